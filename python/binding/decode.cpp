#include <algorithm>
#include <numeric>

#include <nanobind/stl/tuple.h>

#include "binding.h"
#include "drafter/io/layout.h"
#include "eval/evaluate.h"
#include "generate/decoder.h"
#include "generate/replies.h"

namespace blockdraft::binding {
namespace {

std::vector<Prompt> to_prompts(const TokenLists& tokens, const std::vector<uint64_t>& keys) {
  std::vector<Prompt> prompts;
  prompts.reserve(tokens.size());
  for (size_t i = 0; i < tokens.size(); ++i) prompts.push_back({.tokens = tokens[i], .key = keys.at(i)});
  return prompts;
}

void replies(const Target& target, const TokenLists& prompts, const std::vector<uint64_t>& keys, const Dict& settings,
             const Callback<void(int64_t index, std::vector<int32_t> tokens, bool cut_off)>& on_reply,
             int64_t max_sequences) {
  const ReplySettings parsed = to_reply_settings(settings);
  const nb::gil_scoped_release release;
  generate_replies(target, to_prompts(prompts, keys), parsed,
                   [&](int64_t index, const Reply& reply) {
                     const nb::gil_scoped_acquire gil;
                     on_reply(index, reply.tokens, reply.cut_off);
                   },
                   {.max_sequences = max_sequences, .on_step = raise_interrupt});
}

/// Whatever may wait for the mutex that batches share runs without the GIL, which the mutex's holder may need.
class PythonBatch {
 public:
  PythonBatch(const Target& target, const ReplySettings& settings, const Batching& batching) {
    const nb::gil_scoped_release release;
    batch_ = std::make_unique<ReplyBatch>(target, settings, batching);
  }
  PythonBatch(const PythonBatch&) = delete;
  PythonBatch& operator=(const PythonBatch&) = delete;

  ~PythonBatch() {
    const nb::gil_scoped_release release;
    batch_.reset();
  }

  ReplyBatch* operator->() const { return batch_.get(); }

  std::vector<std::tuple<int64_t, std::vector<int32_t>, bool>> step() {
    const nb::gil_scoped_release release;
    std::vector<std::tuple<int64_t, std::vector<int32_t>, bool>> ended;
    for (auto& [id, reply] : batch_->step()) ended.emplace_back(id, std::move(reply.tokens), reply.cut_off);
    return ended;
  }

 private:
  std::unique_ptr<ReplyBatch> batch_;
};

Dict describe_counts(const PythonBatch& batch) {
  const BatchCounts counts = batch->counts();
  return to_dict({{"tokens_written", counts.tokens_written},
                  {"prefilled_tokens", counts.prefilled_tokens},
                  {"reused_tokens", counts.reused_tokens},
                  {"preemptions", counts.preemptions},
                  {"speculative_steps", counts.speculative_steps}});
}

Dict decode(const Target& target, const Drafter* drafter, int64_t tree_budget, const std::vector<int32_t>& prompt,
            const Dict& settings, const Callback<void(std::vector<int32_t>)>& on_tokens) {
  const ReplySettings parsed = to_reply_settings(settings);
  Decoded decoded;
  {
    const nb::gil_scoped_release release;
    decoded = Decoder(target, {drafter, tree_budget}, parsed, std::ssize(prompt)).decode({prompt}, [&](Tokens tokens) {
      const nb::gil_scoped_acquire gil;
      raise_interrupt();
      on_tokens(std::vector(tokens.begin(), tokens.end()));
    });
  }
  return to_dict({{"tokens", decoded.reply.tokens},
                  {"cut_off", decoded.reply.cut_off},
                  {"round_lengths", decoded.rounds},
                  {"seconds", decoded.seconds}});
}

using WrittenReplies = std::vector<std::tuple<std::vector<int32_t>, bool>>;  // tokens, and whether they were cut off

std::vector<Dict> evaluate_drafters(const Target& target, const Path& target_folder, const std::vector<Path>& drafters,
                                    const TokenLists& prompts, const std::vector<std::string>& sources,
                                    const WrittenReplies& written, const Dict& settings,
                                    const std::vector<int64_t>& tree_budgets, int64_t timed_prompts,
                                    int64_t served_drafts, const std::vector<int64_t>& concurrencies,
                                    const ProgressCallback& progress) {
  const EvalSettings parsed{
      to_reply_settings(settings), tree_budgets, timed_prompts, served_drafts, concurrencies, target_folder};
  std::vector<uint64_t> keys(prompts.size());
  std::iota(keys.begin(), keys.end(), 0);
  EvalPrompts data{.prompts = to_prompts(prompts, keys), .sources = sources};
  for (const auto& [tokens, cut_off] : written) data.replies.push_back({.tokens = tokens, .cut_off = cut_off});
  const Json results =
      without_gil([&] { return evaluate(target, drafters, std::move(data), parsed, to_progress(progress)); });
  std::vector<Dict> dicts;
  std::ranges::transform(results, std::back_inserter(dicts), to_dict);
  return dicts;
}

}  // namespace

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

void bind_decode(nb::module_& module) {
  module.def("check_tree_budget", &check_tree_budget, nb::arg("budget"));
  module.def(
      "require_drafter_fits",
      [](const Path& drafter, const Path& target) { read_drafter_config(drafter, TargetConfig::read(target)); },
      nb::arg("drafter_folder"), nb::arg("target_folder"));
  nb::class_<Drafter>(module, "Drafter")
      .def(nb::new_([](const Path& folder, const Target& target) {
             return std::make_shared<Drafter>(Drafter::load(folder, target));
           }),
           nb::arg("folder"), nb::arg("target"));
  module.def("decode", &decode, nb::arg("target"), nb::arg("drafter").none(), nb::arg("tree_budget"), nb::arg("prompt"),
             nb::arg("settings"), nb::arg("on_tokens"));
  module.def("evaluate", &evaluate_drafters, nb::arg("target"), nb::arg("target_folder"), nb::arg("drafter_folders"),
             nb::arg("prompts"), nb::arg("sources"), nb::arg("replies"), nb::arg("settings"), nb::arg("tree_budgets"),
             nb::arg("timed_prompts"), nb::arg("served_drafts"), nb::arg("concurrencies"), nb::arg("progress"));
  nb::class_<PythonBatch>(module, "ReplyBatch")
      .def(
          "__init__",
          [exclusive = std::make_shared<std::mutex>()](PythonBatch* self, const Target& target, const Dict& settings,
                                                       const Drafter* drafter, int64_t max_sequences,
                                                       int64_t max_pages) {
            new (self) PythonBatch(
                target, to_reply_settings(settings),
                {.max_sequences = max_sequences, .drafter = drafter, .max_pages = max_pages, .exclusive = exclusive});
          },
          nb::arg("target"), nb::arg("settings"), nb::arg("drafter").none() = nb::none(), nb::arg("max_sequences") = 0,
          nb::arg("max_pages") = 0, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def(
          "add",
          [](PythonBatch& self, int64_t id, std::vector<int32_t> prompt, uint64_t draw) {
            self->add(id, {std::move(prompt), draw});
          },
          nb::arg("id"), nb::arg("prompt"), nb::arg("draw"))
      .def_prop_ro("wanted", [](const PythonBatch& self) { return self->wanted(); })
      .def_prop_ro("pending", [](const PythonBatch& self) { return self->pending(); })
      .def_prop_ro("tokens_written", [](const PythonBatch& self) { return self->counts().tokens_written; })
      .def_prop_ro("counts", &describe_counts)
      .def("step", &PythonBatch::step, "The id and tokens of each reply that ended, and whether it was cut off.");
  module.def("generate_replies", &replies, nb::arg("target"), nb::arg("prompts"), nb::arg("keys"), nb::arg("settings"),
             nb::arg("on_reply"), nb::arg("max_sequences") = 0);
}

}  // namespace blockdraft::binding
