// Cross-entropy from the summaries of a row's tiles. A thread block takes one row, and each thread owns two
// neighbouring tiles. Of the logits it reads only the tiles of the label, the likeliest token, the candidates and the
// sampled terms.
#include "kernels/loss/head_gemm.h"
#include "kernels/loss/sampled_cross_entropy.cuh"

namespace blockdraft::kernels {
namespace {

using namespace over_logits;

constexpr int kTile = kWideTileColumns;
constexpr int kOwnTiles = 2;

static_assert(kTile == 32 * kVectorSize && kThreads * kOwnTiles * kTile == kMaxSummarisedVocabulary);

/// One lane's vector of a tile that its warp reads.
struct LaneLogits {
  int column;
  Floats values;

  __device__ LaneLogits(const Bf16* row, int vocabulary, int tile)
      : column(tile * kTile + threadIdx.x % 32 * kVectorSize),
        values(to_logits(column < vocabulary ? load_packed(row + column) : Packed{}, column, vocabulary)) {}

  __device__ int first_token_with(float logit) const {
    Top top;
    top.meet(column, values);
    return reduce_lanes(top.logit == logit ? top.token : INT_MAX, Min{});
  }

  __device__ float sum_of_wrong_odds(float offset, int label) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) sum += column + j == label ? 0 : fast_exp(values[j] - offset);
    return reduce_lanes(sum, Sum{});
  }
};

__global__ void __launch_bounds__(kThreads, 3) summarised_cross_entropy_kernel(SummarisedCrossEntropy arguments) {
  const SampledCrossEntropy& a = arguments.loss;
  const Bf16* row = a.logits.values + blockIdx.x * a.logits.row_stride;
  const int label = a.labels[blockIdx.x];
  if (label < 0) return write_unlabelled(a);
  const int vocabulary = a.logits.vocabulary;
  const int tiles = ceil_div(vocabulary, kTile);
  const int first_tile = threadIdx.x * kOwnTiles;
  const int label_tile = label / kTile;

  // A tile's last token stands in for the one that has its peak. Its key is no higher, and the tiles keep their order,
  // so no candidate is lost.
  TileSummary summaries[kOwnTiles];
  Top own;
#pragma unroll
  for (int i = 0; i < kOwnTiles; ++i) {
    const int tile = first_tile + i;
    summaries[i] = tile < tiles ? arguments.summaries[int64_t{blockIdx.x} * tiles + tile] : TileSummary{-INFINITY, 0};
    if (summaries[i].peak > own.logit) own = {summaries[i].peak, (tile + 1) * kTile - 1};
  }
  if (a.candidates.count > 0) write_candidates<kOwnTiles * kTile>(row, vocabulary, own, label, a.candidates);
  const Top top = own.of_block();

  // The label's tile is summed again without it. Subtracting it would lose the others if it is nearly certain.
  float beside_label = 0;
  if (threadIdx.x / 32 == label_tile / (32 * kOwnTiles)) {
    beside_label = LaneLogits(row, vocabulary, label_tile).sum_of_wrong_odds(top.logit, label);
  }
  const auto wrong_odds = [&](int i) {
    return first_tile + i == label_tile ? beside_label : summaries[i].sum * fast_exp(summaries[i].peak - top.logit);
  };
  const Softmax softmax(row, label, top.logit, reduce_block(wrong_odds(0) + wrong_odds(1), Sum{}));
  if (threadIdx.x < 32) {
    const int best = LaneLogits(row, vocabulary, top.token / kTile).first_token_with(top.logit);
    if (threadIdx.x == 0) {
      a.loss[blockIdx.x] = softmax.loss();
      a.best[blockIdx.x] = best;
    }
  }

  __shared__ float second_starts[kThreads];  // within each thread's magnitude; infinite if its second tile has none
  const float first = softmax.magnitude(wrong_odds(0), first_tile == label_tile);
  const float second = softmax.magnitude(wrong_odds(1), first_tile + 1 == label_tile);
  second_starts[threadIdx.x] = second > 0 ? first : INFINITY;
  const auto term_in_tiles = [&](int owner, float point) {
    const bool in_second = point >= second_starts[owner];
    const LaneLogits logits(row, vocabulary, owner * kOwnTiles + (in_second ? 1 : 0));
    const Floats factors = each([&](int j) { return softmax.gradient(logits.values[j], logits.column + j); });
    return term_among(in_second ? point - second_starts[owner] : point, [&](auto visit) {
#pragma unroll
      for (int j = 0; j < kVectorSize; ++j) {
        if (logits.column < vocabulary) visit(Term{logits.column + j, factors[j]});
      }
    });
  };
  write_terms(first + second, term_in_tiles, a.terms);
}

}  // namespace

void run(const SummarisedCrossEntropy& arguments, Stream stream) {
  launch(summarised_cross_entropy_kernel, arguments.loss.logits.rows, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
