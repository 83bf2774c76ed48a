// Distillation losses and their gradient. A thread block takes one row, in three passes: the two softmax normalisers,
// the sums that compare the distributions, and the gradient.
#include "kernels/common/activation.cuh"
#include "kernels/loss/distillation.h"
#include "kernels/loss/logits.cuh"

namespace blockdraft::kernels {
namespace {

using namespace over_logits;

struct Normaliser {
  float log_sum;
  int best;
};

__device__ Normaliser normalise(const Bf16* row, int vocabulary) {
  Top top;
  float sum = 0;  // of exp(logit - top.logit)
  for_own_vectors(row, vocabulary, [&](int column, const Floats& logits) {
    const float before = top.logit;
    top.meet(column, logits);
    sum *= fast_exp(before - top.logit);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) sum += fast_exp(logits[j] - top.logit);
  });
  const Top highest = top.of_block();
  return {highest.logit + logf(reduce_block(sum * fast_exp(top.logit - highest.logit), Sum{})), highest.token};
}

__global__ void __launch_bounds__(kThreads) distillation_kernel(Distillation a) {
  const int vocabulary = a.student.vocabulary;
  Bf16* student = a.student.values + blockIdx.x * a.student.row_stride;
  const int label = a.labels[blockIdx.x];
  if (label < 0) {
    for (int column = threadIdx.x * kVectorSize; column < vocabulary; column += kStep)
      store(student + column, Floats{});
    if (threadIdx.x != 0) return;
    a.loss[blockIdx.x] = a.cross_entropy[blockIdx.x] = a.overlap[blockIdx.x] = 0;
    a.best[blockIdx.x] = 0;
    return;
  }
  const Bf16* teacher = a.teacher.values + a.teacher_rows[blockIdx.x] * a.teacher.row_stride;
  const float label_logit = __bfloat162float(student[label]);
  const Normaliser own = normalise(student, vocabulary);
  const float teacher_log_sum = normalise(teacher, vocabulary).log_sum;

  float overlap = 0;
  float divergence = 0;
  float short_mass = 0;  // the student's, where it is below the teacher
  for_own_vectors(student, vocabulary, [&](int column, const Floats& logits) {
    const Floats teacher_logits = load(teacher + column);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) {
      if (column + j >= vocabulary) break;
      const float log_q = logits[j] - own.log_sum;
      const float log_p = teacher_logits[j] - teacher_log_sum;
      const float q = fast_exp(log_q);
      const float p = fast_exp(log_p);
      overlap += fminf(p, q);
      divergence += p * (log_p - log_q);
      short_mass += q < p ? q : 0;
    }
  });
  overlap = reduce_block(overlap, Sum{});
  divergence = reduce_block(divergence, Sum{});
  short_mass = reduce_block(short_mass, Sum{});

  const float share = expf(-kLkSharpness * overlap);
  const float kl = a.mix.kl + a.mix.lk * share;
  const float tv = a.mix.tv + a.mix.lk * (1 - share);
  for_own_vectors(student, vocabulary, [&](int column, const Floats& logits) {
    const Floats teacher_logits = load(teacher + column);
    store(student + column, each([&](int j) {
            const float q = fast_exp(logits[j] - own.log_sum);
            const float p = fast_exp(teacher_logits[j] - teacher_log_sum);
            return a.mix.ce * (q - (column + j == label)) + kl * (q - p) + tv * q * (short_mass - (q < p));
          }));
  });
  if (threadIdx.x != 0) return;
  const float cross_entropy = own.log_sum - label_logit;
  a.loss[blockIdx.x] = a.mix.ce * cross_entropy + kl * divergence + tv * (1 - overlap);
  a.cross_entropy[blockIdx.x] = cross_entropy;
  a.overlap[blockIdx.x] = overlap;
  a.best[blockIdx.x] = own.best;
}

}  // namespace

void run(const Distillation& arguments, Stream stream) {
  launch(distillation_kernel, arguments.student.rows, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
