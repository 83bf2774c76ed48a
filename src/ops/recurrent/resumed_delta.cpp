#include "ops/recurrent/resumed_delta.h"

#include "base/arithmetic.h"
#include "base/transfer.h"
#include "kernels/recurrent/gated_delta.h"

namespace blockdraft::ops {
namespace {

constexpr double kClosedGate = -1e4;  // its sigmoid and its softplus are 0

}  // namespace

ResumedRows::ResumedRows(const std::vector<int64_t>& lengths, const std::vector<int32_t>& sequences, int64_t conv_taps,
                         at::Device device, int64_t before, int64_t after)
    : sequences(upload(sequences, device)) {
  const int64_t kept = conv_taps - 1;
  std::vector<int64_t> padded_lengths;
  std::vector<int64_t> source_of;
  std::vector<int64_t> given_at(before, -1);
  std::vector<int64_t> history_at;
  std::vector<int64_t> last_at;
  for (const int64_t length : lengths) {
    padded_lengths.push_back(round_up(kept + length, kernels::kDeltaChunk));
    const int64_t end = std::ssize(source_of) + padded_lengths.back();
    source_of.resize(end - length, std::ssize(given_at));
    for (int64_t token = end - length; token < end; ++token) {
      source_of.push_back(std::ssize(given_at));
      given_at.push_back(token);
    }
    for (int64_t back = kept; back > 0; --back) {
      history_at.push_back(end - length - back);
      last_at.push_back(end - back);
    }
  }
  given_at.resize(given_at.size() + after, -1);
  packing = packing_of(padded_lengths, device);
  packing.positions.add_(1);
  sources = upload(source_of, device);
  given = upload(given_at, device);
  history = upload(history_at, device);
  last = upload(last_at, device);
  const Tensor own = given.slice(0, before, given.size(0) - after);
  is_padding = sources.new_ones({sources.size(0), 1}, at::kBool).index_fill_(0, own, false);
}

Tensor resume_gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                          const ResumedRows& rows, const Tensor& states, const Tensor& recent) {
  return resume_gated_delta(backend, inputs, weights, rows, states, recent, Scaling::kNone).values;
}

Activation resume_gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                              const ResumedRows& rows, const Tensor& states, const Tensor& recent, Scaling scaling) {
  const auto spread = [&](const Tensor& tokens) { return tokens.index_select(0, rows.sources); };
  const auto gate = [&](const Tensor& tokens) { return spread(tokens).masked_fill_(rows.is_padding, kClosedGate); };
  const Tensor qkv =
      spread(inputs.qkv).index_copy_(0, rows.history, recent.index_select(0, rows.sequences).flatten(0, 1));
  recent.index_copy_(0, rows.sequences.to(at::kLong),
                     qkv.index_select(0, rows.last).unflatten(0, {rows.sequences.size(0), recent.size(1)}));
  return gated_delta(backend, {qkv, inputs.z, gate(inputs.a), gate(inputs.b)}, weights, rows.packing,
                     {.states = states, .sequences = rows.sequences, .resumes = true}, scaling, rows.given);
}

}  // namespace blockdraft::ops
