#include "target/target.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <nanobind/ndarray.h>

#include "binding.h"
#include "eval/mtp_replay.h"
#include "generate/cached_target.h"
#include "ops/gemm/capabilities.h"
#include "target/any_family.h"
#include "target/cut.h"

namespace blockdraft::binding {
namespace {

using Matrix = nb::ndarray<nb::numpy, float>;
using TapsAndLogits = nb::typed<nb::tuple, std::optional<Matrix>, std::optional<Matrix>>;

Dict describe(const TargetInfo& config) {
  return to_dict({{"family", config.family},
                  {"layers", config.layers},
                  {"hidden", config.hidden},
                  {"mlp_width", config.mlp_width},
                  {"vocabulary", config.vocabulary},
                  {"max_positions", config.max_positions},
                  {"stop_tokens", config.stop_tokens},
                  {"named_tokens", config.named_tokens}});
}

std::shared_ptr<Target> load(const Path& folder, const ops::SharedBackend& backend, std::optional<int64_t> layers,
                             const std::optional<ProgressCallback>& progress) {
  const Progress report = progress ? to_progress(*progress) : no_progress;
  const nb::gil_scoped_release release;
  return std::make_shared<Target>(Target::load(folder, backend, layers, report));
}

/// `counts` gives each stage's number of layers. Without it they follow the devices' free memory.
std::shared_ptr<Target> load_in_stages(const Path& folder, const std::vector<ops::SharedBackend>& backends,
                                       const std::vector<int64_t>& counts,
                                       const std::optional<ProgressCallback>& progress) {
  if (backends.size() == 1) return load(folder, backends[0], {}, progress);
  const Progress report = progress ? to_progress(*progress) : no_progress;
  const nb::gil_scoped_release release;
  const TargetConfig config = TargetConfig::read(folder);
  std::vector<LayerRange> layers;
  layers.reserve(counts.size());
  for (int64_t end = 0; const int64_t count : counts) layers.push_back({end, end += count});
  if (counts.empty()) {
    std::vector<int64_t> free_bytes;
    free_bytes.reserve(backends.size());
    for (const ops::SharedBackend& each : backends)
      free_bytes.push_back(blockdraft::describe(each->device()).free_bytes);
    const ops::Backend& first = *backends.at(0);
    const LayerCosts costs(config, first.precision(), ops::keeps_fp8_blocks(first.info().capability), 1);
    layers = cut_by_memory(costs, config, first.precision(), free_bytes);
  }
  require(layers.size() == backends.size() && layers.back().end == config.layers, "The stages must share the target's ",
          config.layers, " layers between them.");
  Cut cut;
  for (size_t stage = 0; stage < backends.size(); ++stage) cut.push_back({backends[stage], layers[stage]});
  return std::make_shared<Target>(Target::load(folder, cut, report));
}

std::shared_ptr<Target> with_random_weights(const Path& folder, const ops::SharedBackend& backend) {
  return std::make_shared<Target>(Target::random(TargetConfig::read(folder), backend, /*seed=*/0));
}

nb::object to_numpy(const Tensor& matrix) {
  if (!matrix.defined()) return nb::none();
  const Tensor values = matrix.to(at::kCPU, at::kFloat).contiguous();
  const Matrix view(values.data_ptr(), {static_cast<size_t>(values.size(0)), static_cast<size_t>(values.size(1))});
  return nb::cast(view, nb::rv_policy::copy);
}

/// The rows end to end, on the target's device.
Tensor packed_tokens(const Target& target, const TokenLists& rows) {
  std::vector<int32_t> tokens;
  for (const auto& row : rows) tokens.insert(tokens.end(), row.begin(), row.end());
  require(!tokens.empty(), "The rows hold no token.");
  const int64_t size = target.config().vocabulary;
  for (const int32_t id : tokens) {
    require(0 <= id && id < size, "The token id ", id, " is outside the target's vocabulary of ", size, ".");
  }
  return at::tensor(tokens).to(target.backend()->device());
}

/// Packs `rows` into one pass. Returns taps [tokens, taps * H] and logits [tokens, V], or None in their place.
TapsAndLogits forward(const Target& target, const TokenLists& rows, const std::vector<int64_t>& taps,
                      bool with_logits) {
  const ops::Backend& backend = *target.backend();
  const Tensor tokens = packed_tokens(target, rows);
  std::vector<int64_t> lengths;
  for (const auto& row : rows) lengths.push_back(std::ssize(row));
  TargetOutput output;
  Tensor logits;
  {
    const nb::gil_scoped_release release;
    output =
        target.forward(tokens, ops::packing_of(lengths, backend.device()), {.taps = taps, .final_hidden = with_logits});
    if (with_logits) logits = target.logits(output.final_hidden);
  }
  return nb::make_tuple(to_numpy(output.taps), to_numpy(logits));
}

/// The same for one row, as generation computes it: the first `prompt` tokens in one pass, and then one at a time.
/// The logits begin with those of the prompt's last token.
TapsAndLogits forward_by_token(const Target& target, const std::vector<int32_t>& row, const std::vector<int64_t>& taps,
                               int64_t prompt) {
  const Tensor tokens = packed_tokens(target, {row});
  require(1 <= prompt && prompt <= std::ssize(row), "The prompt must have from 1 to ", row.size(), " tokens.");
  CachedTarget cached(target, CacheSize::for_one_sequence(target.config(), std::ssize(row), prompt), taps);
  const Prefilled first = cached.prefill(std::array{Chunk{std::span(row).first(prompt)}});
  std::vector<Tensor> all_taps{first.taps};
  std::vector<Tensor> logits{first.logits};
  const ops::Step step{.places = {tokens.new_zeros({1}), tokens.new_empty({1}), cached.page_table()},
                       .tree = ops::chain(1, 1, tokens.device())};
  for (int64_t position = prompt; position < std::ssize(row); ++position) {
    step.places.lengths.fill_(position);
    step.tree.tokens.copy_(tokens[position]);
    const Stepped next = cached.step(step);
    all_taps.push_back(next.taps);
    logits.push_back(next.logits);
  }
  return nb::make_tuple(to_numpy(at::cat(all_taps)), to_numpy(at::cat(logits)));
}

/// For the drafts of the MTP head in `folder` at each token of `row` but its first and last. -> [anchors * drafts, V]
nb::typed<nb::object, Matrix> forward_mtp(const Target& target, const Path& folder, const std::vector<int32_t>& row,
                                          int64_t drafts) {
  require(packed_tokens(target, {row}).size(0) > 2 && drafts > 0, "It takes at least three tokens and one draft.");
  const std::optional<MtpHead> head = MtpHead::load(folder, target);
  if (!head) refuse("A ", target.config().family, " model has no MTP head.");
  return to_numpy(mtp_logits(*head, row, 1, drafts).flatten(0, 1));
}

}  // namespace

void bind_target(nb::module_& module) {
  module.def(
      "target_config", [](const Path& folder) { return describe(TargetConfig::read(folder)); }, nb::arg("folder"));
  module.def(
      "target_info", [](const Path& folder) { return describe(read_target_info(folder)); }, nb::arg("folder"),
      "As `target_config`, for a target of any family.");
  nb::class_<Target>(module, "Target")
      .def(nb::new_(&load), nb::arg("folder"), nb::arg("backend"), nb::arg("layers") = nb::none(),
           nb::arg("progress") = nb::none())
      .def(nb::new_(&load_in_stages), nb::arg("folder"), nb::arg("backends"),
           nb::arg("layers") = std::vector<int64_t>{}, nb::arg("progress") = nb::none())
      .def_static("random", &with_random_weights, nb::arg("folder"), nb::arg("backend"))
      .def_prop_ro("config", [](const Target& target) { return describe(target.config()); })
      .def("forward", &forward, nb::arg("rows"), nb::arg("taps") = std::vector<int64_t>{}, nb::arg("logits") = true)
      .def("forward_mtp", &forward_mtp, nb::arg("folder"), nb::arg("row"), nb::arg("drafts"))
      .def("forward_by_token", &forward_by_token, nb::arg("row"), nb::arg("taps"), nb::arg("prompt"));
}

}  // namespace blockdraft::binding
