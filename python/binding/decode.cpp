#include "binding.h"
#include "decode/replies.h"

namespace blockdraft::binding {
namespace {

using TokenLists = std::vector<std::vector<int32_t>>;

ReplySettings to_reply_settings(nb::handle values) {
  const Config settings(to_json(values), "The settings of decoding");
  const Sampling defaults;
  return {.max_new_tokens = settings.get<int64_t>("max_new_tokens"),
          .stop_tokens = settings.get<std::vector<int32_t>>("stop_tokens", {}),
          .sampling = {.temperature = settings.get("temperature", defaults.temperature),
                       .top_k = settings.get("top_k", defaults.top_k),
                       .top_p = settings.get("top_p", defaults.top_p),
                       .seed = settings.get("seed", defaults.seed)}};
}

std::vector<Prompt> to_prompts(const TokenLists& tokens, const std::vector<uint64_t>& keys) {
  std::vector<Prompt> prompts;
  for (size_t i = 0; i < tokens.size(); ++i) prompts.push_back({.tokens = tokens[i], .key = keys.at(i)});
  return prompts;
}

/// For use without the GIL.
void raise_interrupt() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void replies(const Target& target, const TokenLists& prompts, const std::vector<uint64_t>& keys, nb::handle settings,
             nb::handle on_reply, int64_t max_sequences) {
  const ReplySettings parsed = to_reply_settings(settings);
  const nb::gil_scoped_release release;
  generate_replies(target, to_prompts(prompts, keys), parsed,
                   [&](int64_t index, const Reply& reply) {
                     const nb::gil_scoped_acquire gil;
                     on_reply(index, reply.tokens, reply.cut_off);
                   },
                   {.max_sequences = max_sequences, .on_step = raise_interrupt});
}

}  // namespace

void bind_decode(nb::module_& module) {
  module.def("generate_replies", &replies, nb::arg("target"), nb::arg("prompts"), nb::arg("keys"), nb::arg("settings"),
             nb::arg("on_reply"), nb::arg("max_sequences") = 0);
}

}  // namespace blockdraft::binding
