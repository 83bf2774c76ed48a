#include "features/calibration.h"

#include <ATen/ops/zeros.h>

namespace blockdraft {
namespace {

void require_signal(const Tensor& features, const std::vector<int64_t>& taps, const Row& row) {
  const Tensor nonzero = features.unflatten(1, {std::ssize(taps), -1}).ne(0).any(2).any(0).cpu();
  for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
    require(nonzero[tap].item<bool>(), row.origin, " gives only zeros in the target's layer ", taps[tap],
            ", so nothing can be learned from it. Check the target's weights.");
  }
}

/// [channels] on the host. A few tokens, such as a row's first, have huge activations. The drafter normalises each
/// token, so they are first brought down to the median's length.
Tensor summed_squares(const Tensor& features) {
  const Tensor squares = features.to(at::kFloat).square();
  const Tensor lengths = squares.sum(1, /*keepdim=*/true);
  return squares.mul_(lengths.nanmedian().div(lengths).clamp_max(1)).nansum(0).cpu();
}

}  // namespace

Calibration calibrate(const FeatureSource& source, const std::vector<Row>& rows, const std::vector<int64_t>& taps) {
  double trained = 0;
  double agreed = 0;
  bool predicts = true;
  int64_t tokens = 0;
  const Tensor squares = at::zeros({std::ssize(taps) * source.info().hidden}, at::kFloat);
  for (const Row& row : rows) {
    const RowPrediction prediction = source.predict(row);
    require_signal(prediction.taps, taps, row);
    squares.add_(summed_squares(prediction.taps));
    tokens += prediction.taps.size(0);
    predicts = prediction.likeliest.defined();
    if (!predicts) continue;
    const int32_t* likeliest = prediction.likeliest.const_data_ptr<int32_t>();
    for (int64_t token = std::ssize(row.prompt()); token < std::ssize(row.tokens); ++token, ++likeliest) {
      trained += row.trained[token];
      agreed += row.trained[token] && *likeliest == row.tokens[token] ? 1 : 0;
    }
  }
  return {predicts ? std::optional(agreed / std::max(trained, 1.0)) : std::nullopt, squares.div(tokens)};
}

}  // namespace blockdraft
