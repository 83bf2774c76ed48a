// Losses of a student's logits against a teacher's, with their gradient.
#pragma once

#include "kernels/loss/head.h"

namespace blockdraft::kernels {

/// The weight of each term. With p the teacher's distribution, q the student's and A = sum min(p, q):
struct LossMix {
  float ce = 1;  // -log q(label)
  float kl = 0;  // sum p log(p / q)
  float tv = 0;  // 1 - A
  float lk = 0;  // a share exp(-kLkSharpness * A) of kl, held constant, and the rest of tv
};

constexpr float kLkSharpness = 3;

struct Distillation {
  Logits student;               // overwritten with the gradient of each row's loss
  Logits teacher;               // may be the student, each row its own
  const int32_t* teacher_rows;  // this and the rest are [student rows]
  const int32_t* labels;        // a negative one gives zeros
  LossMix mix;
  float* loss;
  float* cross_entropy;
  float* overlap;
  int32_t* best;
};
void run(const Distillation& arguments, Stream stream);

}  // namespace blockdraft::kernels
