// Distillation losses and their gradient. A thread block takes one row. Its first pass finds the two softmax
// normalisers, and its second the sums that compare the distributions. The second also writes the gradient, unless that
// depends on those sums, as it does with a TV term.
#include "kernels/common/activation.cuh"
#include "kernels/loss/distillation.h"
#include "kernels/loss/logits.cuh"

namespace blockdraft::kernels {
namespace {

using namespace over_logits;

struct Rows {
  Bf16* student;
  const Bf16* teacher;
  int vocabulary;
};

/// As for_own_vectors, with visit(column, student's logits, teacher's logits).
template <class Visit>
__device__ void for_own_pairs(const Rows& rows, Visit visit) {
  constexpr int kPairs = kBatch / 2;
  for (int first = threadIdx.x * kVectorSize; first < rows.vocabulary; first += kPairs * kStep) {
    Packed student[kPairs];
    Packed teacher[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (first + i * kStep >= rows.vocabulary) break;
      student[i] = load_packed(rows.student + first + i * kStep);
      teacher[i] = load_packed(rows.teacher + first + i * kStep);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int column = first + i * kStep;
      if (column >= rows.vocabulary) break;
      visit(column, to_logits(student[i], column, rows.vocabulary), to_logits(teacher[i], column, rows.vocabulary));
    }
  }
}

struct Normaliser {
  Top top;
  float sum = 0;  // of exp(logit - top.logit)

  __device__ void meet(int column, const Floats& logits) {
    const float before = top.logit;
    top.meet(column, logits);
    sum *= fast_exp(before - top.logit);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) sum += fast_exp(logits[j] - top.logit);
  }

  __device__ float log_sum_of_block() const {
    const float highest = reduce_block(top.logit, Max{});
    return highest + logf(reduce_block(sum * fast_exp(top.logit - highest), Sum{}));
  }
};

/// A token's probability for the student, q, and for the teacher, p.
struct Token {
  float q;
  float p;
  float log_ratio;  // of p to q
};

struct Comparison {
  float overlap = 0;
  float divergence = 0;
  float short_mass = 0;  // the student's, where it is below the teacher

  __device__ void add(Token token) {
    overlap += fminf(token.p, token.q);
    divergence += token.p == 0 ? 0 : token.p * token.log_ratio;  // 0 log 0 is 0, as past the row's end
    short_mass += token.q < token.p ? token.q : 0;
  }

  __device__ Comparison of_block() const {
    return {reduce_block(overlap, Sum{}), reduce_block(divergence, Sum{}), reduce_block(short_mass, Sum{})};
  }
};

/// The same mix, with its LK term shared out between KL and TV.
__device__ LossMix without_lk(const LossMix& mix, float overlap) {
  const float share = expf(-kLkSharpness * overlap);
  return {mix.ce, mix.kl + mix.lk * share, mix.tv + mix.lk * (1 - share), 0};
}

__device__ void report_unlabelled(const Distillation& a, Bf16* row) {
  for (int column = threadIdx.x * kVectorSize; column < a.student.vocabulary; column += kStep)
    store(row + column, Floats{});
  if (threadIdx.x != 0) return;
  a.loss[blockIdx.x] = a.cross_entropy[blockIdx.x] = a.overlap[blockIdx.x] = 0;
  a.best[blockIdx.x] = 0;
}

template <bool kWithTv>
__global__ void __launch_bounds__(kThreads, 2) distillation_kernel(Distillation a) {
  Bf16* own_row = a.student.values + blockIdx.x * a.student.row_stride;
  const int label = a.labels[blockIdx.x];
  if (label < 0) return report_unlabelled(a, own_row);
  const Rows rows{own_row, a.teacher.values + a.teacher_rows[blockIdx.x] * a.teacher.row_stride,
                  static_cast<int>(a.student.vocabulary)};
  const float label_logit = __bfloat162float(own_row[label]);

  Normaliser student;
  Normaliser teacher;
  for_own_pairs(rows, [&](int column, const Floats& own, const Floats& taught) {
    student.meet(column, own);
    teacher.meet(column, taught);
  });
  const int best = student.top.of_block().token;
  const float student_log_sum = student.log_sum_of_block();
  const float teacher_log_sum = teacher.log_sum_of_block();
  const auto token_of = [&](float own, float taught) {
    const float log_q = own - student_log_sum;
    const float log_p = taught - teacher_log_sum;
    return Token{fast_exp(log_q), fast_exp(log_p), log_p - log_q};
  };

  Comparison sums;
  LossMix mix = a.mix;
  if constexpr (kWithTv) {
    for_own_pairs(rows, [&](int /*column*/, const Floats& own, const Floats& taught) {
#pragma unroll
      for (int j = 0; j < kVectorSize; ++j) sums.add(token_of(own[j], taught[j]));
    });
    sums = sums.of_block();
    mix = without_lk(mix, sums.overlap);
  }
  for_own_pairs(rows, [&](int column, const Floats& own, const Floats& taught) {
    store(own_row + column, each([&](int j) {
            const Token token = token_of(own[j], taught[j]);
            if constexpr (!kWithTv) sums.add(token);
            const float gradient = mix.ce * (token.q - (column + j == label)) + mix.kl * (token.q - token.p);
            return kWithTv ? gradient + mix.tv * token.q * (sums.short_mass - (token.q < token.p)) : gradient;
          }));
  });
  if constexpr (!kWithTv) sums = sums.of_block();

  if (threadIdx.x != 0) return;
  const float cross_entropy = student_log_sum - label_logit;
  a.loss[blockIdx.x] = mix.ce * cross_entropy + mix.kl * sums.divergence + mix.tv * (1 - sums.overlap);
  a.cross_entropy[blockIdx.x] = cross_entropy;
  a.overlap[blockIdx.x] = sums.overlap;
  a.best[blockIdx.x] = best;
}

}  // namespace

void run(const Distillation& arguments, Stream stream) {
  const bool with_tv = arguments.mix.tv != 0 || arguments.mix.lk != 0;
  launch(with_tv ? distillation_kernel<true> : distillation_kernel<false>, arguments.student.rows, kThreads, 0, stream,
         arguments);
}

}  // namespace blockdraft::kernels
