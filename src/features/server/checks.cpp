#include "features/server/checks.h"

#include <ATen/ops/cosine_similarity.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "base/random.h"
#include "base/units.h"
#include "target/cost.h"

namespace blockdraft {
namespace {

constexpr int64_t kProbeTokens = 32;
constexpr int64_t kStarts = 16;
constexpr double kMostLogitError = 0.1;  // relative to the spread of the likeliest tokens' logits
constexpr double kMostScaleError = 0.1;
constexpr double kRoundingOfLogits = 0x1p-8;  // a server computes them in bf16
constexpr double kGainOfRarerNorm = 1.25;
constexpr double kCosineOfEqualStates = 0.9999;
constexpr int64_t kSampledTokens = 8;
constexpr int64_t kSampledChannels = 16;
constexpr double kMostSampleDistance = 0.15;
constexpr int64_t kMostBytesToCompare = 8 * kGiB;

/// A vocabulary has its common pieces early, after any control tokens and bytes. Runs record the states of these.
std::vector<int32_t> probe_tokens(const TargetInfo& target) {
  Random random(0, Purpose::kBenchmark);
  std::vector<int32_t> tokens(kProbeTokens);
  for (int32_t& token : tokens) {
    token = static_cast<int32_t>(target.vocabulary / 32 + random.below(ceil_div(target.vocabulary, 8)));
  }
  return tokens;
}

struct LogitFit {
  double scale = 1;            // that brings our logits closest to the server's
  double error = 0;            // after that
  double beyond_rounding = 0;  // the part of it that bf16 does not explain
};

/// Log probabilities are logits less a constant for each row, so both are centred.
LogitFit fit_logits(const Tensor& logits, const Tensor& logprobs) {
  const Tensor ours = logits.sub(logits.mean(1, /*keepdim=*/true));
  const Tensor theirs = logprobs.sub(logprobs.mean(1, /*keepdim=*/true));
  const double scale = ours.mul(theirs).sum().div(ours.square().sum().clamp_min(1e-30)).clamp_min(0).item<double>();
  const Tensor errors = ours.mul(scale).sub(theirs).abs();
  const auto relative = [&](const Tensor& part) { return part.norm().div(theirs.norm()).item<double>(); };
  return {scale, relative(errors), relative(errors.sub(logits.abs(), scale * kRoundingOfLogits).clamp_min(0))};
}

/// The median over the tokens, since a few have huge activations. Both are [tokens, channels].
double relative_distance(const Tensor& states, const Tensor& reference) {
  return states.sub(reference).norm(2, {1}).div(reference.norm(2, {1}).clamp_min(1e-30)).median().item<double>();
}

void require_no_embedding(const Probe& probe, const StoredVocabulary& stored, const StateLayout& layout) {
  const Tensor embedded = stored.embedding_rows(at::tensor(probe.tokens).to(at::kLong));
  require(at::cosine_similarity(probe.states.select(1, 0), embedded).median().item<double>() < kCosineOfEqualStates,
          "The first hidden state of ", probe.url,
          " is the embedding, so its layer ids are too low: each is a tap plus 1. ", layout.remedy());
}

/// [tokens, layers, H]: the outputs of the target's first `layers` layers, or of as many as are small enough to run on
/// the CPU. Undefined if none is, or if they are not implemented or not on this machine.
Tensor own_states(const Path& folder, const std::vector<int32_t>& tokens, int64_t layers) {
  try {
    const TargetConfig config = TargetConfig::read(folder);
    const ops::BackendOptions options{.precision = ops::Precision::kBf16};
    while (layers > 0 && target_cost(config, options.precision, layers, kProbeTokens).layer_bytes > kMostBytesToCompare)
      --layers;
    if (layers == 0) return {};
    const Target target = Target::load(folder, std::make_shared<ops::Backend>(at::kCPU, options), layers);
    OutputRequest request;
    for (int64_t layer = 0; layer < layers; ++layer) request.taps.push_back(layer);
    const Tensor taps = target.forward(at::tensor(tokens), ops::packing_of({kProbeTokens}, at::kCPU), request).taps;
    return taps.unflatten(1, {layers, -1}).to(at::kFloat);
  } catch (const UserError&) {
    return {};
  }
}

/// A server's quantisation moves its states too, so the test is which of our layers is nearest.
void require_layer_id(const Probe& probe, int64_t state, const Tensor& own, const StateLayout& layout) {
  std::vector<double> distances;
  for (const Tensor& layer : own.unbind(1))
    distances.push_back(relative_distance(probe.states.select(1, state), layer));
  const int64_t nearest = std::ranges::min_element(distances) - distances.begin();
  require(nearest + 1 == layout.layer_ids[state], "Hidden state ", state + 1, " of ", probe.url,
          " is nearest to the output of the target's layer ", nearest, ", and its tap is layer ",
          layout.layer_ids[state] - 1, ". Each layer id is a tap plus 1. ", layout.remedy());
}

Json sample_of(const Probe& probe) {
  const Tensor values = probe.states.slice(0, -kSampledTokens).slice(2, 0, kSampledChannels).contiguous();
  return std::vector(values.const_data_ptr<float>(), values.const_data_ptr<float>() + values.numel());
}

/// The layer ids at which two samples differ by more than rounding explains.
std::vector<int64_t> differing_ids(const Json& one, const Json& other, const StateLayout& layout) {
  const auto is_number = [](const Json& value) { return value.is_number(); };
  if (!other.is_array() || one.size() != other.size() || !std::all_of(other.begin(), other.end(), is_number)) {
    return layout.layer_ids;
  }
  const auto states = [&](const Json& sample, int64_t index) {
    const Tensor values = at::tensor(sample.get<std::vector<float>>());
    return values.view({kSampledTokens, std::ssize(layout.layer_ids), -1}).select(1, index);
  };
  std::vector<int64_t> ids;
  for (int64_t index = 0; index < std::ssize(layout.layer_ids); ++index) {
    if (relative_distance(states(one, index), states(other, index)) > kMostSampleDistance) {
      ids.push_back(layout.layer_ids[index]);
    }
  }
  return ids;
}

}  // namespace

Probe Probe::of(ServerClient& client, int64_t server, const TargetInfo& target, const StateLayout& layout) {
  Probe probe{.tokens = probe_tokens(target)};
  const auto start = [&](int64_t index) { return Tokens(probe.tokens).first(kProbeTokens - kStarts + 1 + index); };
  std::vector<int64_t> requests;
  requests.reserve(kStarts);
  for (int64_t index = 0; index < kStarts; ++index) requests.push_back(client.probe(start(index), server));
  std::vector<Tensor> last;
  std::vector<Tensor> likeliest;
  std::vector<Tensor> logprobs;
  for (int64_t index = 0; index < kStarts; ++index) {
    const ServedRow row = receive_row(client, requests[index], start(index), layout);
    probe.url = row.answer.url;
    probe.states = row.states.to(at::kFloat);
    require(probe.states.isfinite().all().item<bool>(), probe.url,
            " gave hidden states that are infinite or NaN. If it runs in float16, launch it with --dtype bfloat16.");
    last.push_back(probe.states[-1][-1]);
    likeliest.push_back(at::tensor(row.answer.likeliest));
    logprobs.push_back(at::tensor(row.answer.logprobs));
  }
  probe.last = at::stack(last);
  probe.likeliest = at::stack(likeliest);
  probe.logprobs = at::stack(logprobs);
  require(probe.likeliest.max().item<int64_t>() < target.vocabulary, probe.url,
          " predicts token ids that --target does not have. It must serve the same model.");
  return probe;
}

FinalNorm fit_final_norm(const Probe& probe, const StoredVocabulary& stored, const TargetInfo& target,
                         const FeatureSpec& spec) {
  const Tensor rows = stored.head_rows(probe.likeliest.flatten()).unflatten(0, probe.likeliest.sizes());
  const std::vector<FinalNorm> norms = FinalNorm::candidates(stored, target.norm_eps);
  size_t chosen = 0;
  LogitFit best;
  for (size_t index = 0; index < norms.size(); ++index) {
    const Tensor logits = stored.logits().apply(rows.mul(norms[index].apply(probe.last).unsqueeze(1)).sum(2));
    const LogitFit fit = fit_logits(logits, probe.logprobs);
    // Gains that are all alike fit with and without an offset, and only the scale tells the two apart.
    const auto misfit = [](const LogitFit& each) {
      return each.error + kMostScaleError * std::min(std::abs(each.scale - 1), 0.5);
    };
    if (index > 0 && misfit(fit) * kGainOfRarerNorm >= misfit(best)) continue;
    chosen = index;
    best = fit;
  }
  require(
      best.beyond_rounding <= kMostLogitError, "The last hidden state of ", probe.url,
      " does not give the server's own next tokens through the target's final norm and head: the logits are off by ",
      percent(best.error), " of their spread. Its last layer id is not ", target.layers,
      ", or it serves another model than --target. ",
      StateLayout(spec.taps, target, /*with_final_state=*/true).remedy(),
      " If the model does more than a norm before its head, add --no-server-final-state to both commands.");
  require(!spec.final_hidden || std::abs(best.scale - 1) <= kMostScaleError, probe.url, " scales its logits by ",
          decimal(best.scale, 3),
          ", which the target's config does not tell of. Train a dflash drafter with --loss ce ",
          "and --labels data, which need no logits.");
  return norms[chosen];
}

ServerFindings check_servers(ServerClient& client, const Path& folder, const TargetInfo& target,
                             const FeatureSpec& spec, const Json& earlier_sample) {
  const StateLayout layout(spec.taps, target, client.gives_final_state());
  const StoredVocabulary stored(folder, target);
  std::vector<Probe> probes;
  for (int64_t server = 0; server < client.servers(); ++server) {
    const Probe& probe = probes.emplace_back(Probe::of(client, server, target, layout));
    require_no_embedding(probe, stored, layout);
    if (layout.has_final_state) fit_final_norm(probe, stored, target, spec);
  }
  // To tell a layer from the next, both must have been run.
  const auto layers_for = [&](int64_t id) { return std::min(id + 1, target.layers); };
  const Tensor own = own_states(folder, probes[0].tokens, layers_for(std::ranges::max(spec.taps) + 1));
  ServerFindings findings{.sample = earlier_sample.is_null() ? sample_of(probes[0]) : earlier_sample};
  for (int64_t state = 0; state < std::ssize(layout.layer_ids) - (layout.has_final_state ? 1 : 0); ++state) {
    if (own.defined() && own.size(1) >= layers_for(layout.layer_ids[state])) {
      for (const Probe& probe : probes) require_layer_id(probe, state, own, layout);
    } else {
      findings.unchecked_layer_ids.push_back(layout.layer_ids[state]);
    }
  }
  for (const Probe& probe : probes) {
    const std::vector<int64_t> ids = differing_ids(sample_of(probe), findings.sample, layout);
    if (ids.empty()) continue;
    findings.warnings.push_back(concat(
        "At the layer ids [", join(ids), "], the hidden states of ", probe.url, " differ from those ",
        earlier_sample.is_null() ? "of " + probes[0].url : "that the run began with",
        ". Unless that is because of quantisation, one of the two has other layer ids or weights. ", layout.remedy()));
  }
  return findings;
}

}  // namespace blockdraft
