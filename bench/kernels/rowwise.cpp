// Times the kernels that are bound by memory bandwidth, at the workloads' shapes, beside a plain copy.
#include <cstdio>

#include "kernels/loss/head.h"
#include "ops/launch.h"
#include "ops/loss/distillation.h"
#include "ops/rowwise/adamw.h"
#include "ops/rowwise/rope.h"
#include "ops/rowwise/swiglu.h"
#include "stopwatch.h"

namespace blockdraft::bench {
namespace {

using at::Tensor;
using ops::Scaling;

constexpr int64_t kRows = 8192;

class Bench {
 public:
  void copy() const {
    const Tensor from = random({1 << 28});
    Tensor to = at::empty_like(from);
    report("copy", from, 4, [&] { at::neg_out(to, from); });  // a graph's own copies are slower
  }

  void norm(int64_t width) const {
    const Tensor x = random({kRows, width});
    const Tensor update = random({kRows, width});
    const Tensor grad = random({kRows, width});
    const ops::Norm norm{random({width})};
    ops::Gradient gain{norm.weight.to(at::kFloat)};
    report("add_rms_norm", x, 8, [&] { ops::add_rms_norm(backend_, x, update, norm); });
    report("add_rms_norm, FP8 rows", x, 9, [&] { ops::add_rms_norm(backend_, x, update, norm, Scaling::kRows); });
    report("add_rms_norm, FP8 blocks", x, 9, [&] { ops::add_rms_norm(backend_, x, update, norm, Scaling::kBlocks); });
    report("add_rms_norm_backward", x, 8, [&] { ops::add_rms_norm_backward(backend_, grad, update, x, norm, gain); });
  }

  void rope(int64_t count, int64_t size, int64_t rotated) const {
    const Tensor heads = random({kRows, count, size});
    const Tensor grad_out = random(heads.sizes());
    const Tensor grad = at::empty_like(heads);
    const Tensor rotation = random({kRows, rotated}).to(at::kFloat);
    const ops::Norm norm{random({size})};
    ops::Gradient gain{norm.weight.to(at::kFloat)};
    report("norm_rope", heads, 4, [&] { ops::norm_rope(backend_, heads, norm, rotation); });
    report("norm_rope_backward", heads, 6,
           [&] { ops::norm_rope_backward(backend_, grad_out, heads, norm, rotation, grad, gain); });
  }

  void swiglu(int64_t width) const {
    const Tensor gate_up = random({kRows, 2 * width});
    const Tensor out = random({kRows, width});
    report("swiglu", out, 6, [&] { ops::swiglu(backend_, gate_up); });
    report("swiglu, FP8 rows", out, 5, [&] { ops::swiglu(backend_, gate_up, Scaling::kRows); });
    report("swiglu, FP8 blocks", out, 5, [&] { ops::swiglu(backend_, gate_up, Scaling::kBlocks); });
    report("swiglu_backward", out, 10, [&] { ops::swiglu_backward(backend_, out, gate_up); });
  }

  void quantise(int64_t width) const {
    const Tensor x = random({kRows, width});
    report("quantise", x, 3, [&] { ops::quantise(backend_, x); });
    report("quantise_transposed", x, 5, [&] { ops::quantise_transposed(backend_, x); });
  }

  void cross_entropy(int64_t rows, int64_t vocabulary) const {
    const Tensor logits = random({rows, vocabulary});
    const Tensor labels = at::randint(vocabulary, {rows}, logits.options().dtype(at::kInt));
    const Tensor results = logits.new_empty({3, rows}, at::kFloat);
    const Tensor best = at::empty_like(labels);
    for (const Tensor& odds : {Tensor(), logits.to(at::kFloat8_e4m3fn)}) {
      const kernels::CrossEntropy arguments{.logits = {ops::dense(logits), vocabulary, rows, vocabulary},
                                            .labels = ops::dense(labels),
                                            .quantised = ops::dense(odds),
                                            .scale = ops::dense(results[0]),
                                            .miss = ops::dense(results[1]),
                                            .loss = ops::dense(results[2]),
                                            .best = ops::dense(best)};
      report(odds.defined() ? "cross-entropy, FP8" : "cross-entropy", logits, odds.defined() ? 5 : 4,
             [&] { ops::launch(backend_, arguments); });
    }
  }

  /// About two of the student's rows share each of the teacher's, as in training.
  void distillation(int64_t rows, int64_t vocabulary) const {
    const Tensor logits = random({rows, vocabulary});
    const auto ints = logits.options().dtype(at::kInt);
    const Tensor labels = at::randint(vocabulary, {rows}, ints);
    const ops::TeacherLogits teacher{random({rows / 2, vocabulary}), at::arange(rows, ints).floor_divide(2)};
    report("KL", logits, 8, [&] { ops::distil(backend_, logits, labels, teacher, {.ce = 0, .kl = 1}); });
    report("TV", logits, 11, [&] { ops::distil(backend_, logits, labels, teacher, {.ce = 0, .tv = 1}); });
  }

  void adamw(int64_t size) const {
    const Tensor weights = random({size});
    const Tensor gradient = weights.to(at::kFloat);
    const ops::AdamWState state{gradient.clone(), gradient.clone(), gradient.square()};
    const Tensor one = gradient.new_ones({});
    const Tensor total = gradient.new_zeros({});
    report("squared norm", weights, 4, [&] { ops::add_squared_norm(backend_, gradient, total); });
    report("adamw", weights, 30,
           [&] { ops::adamw_step(backend_, {.learning_rate = 1e-4}, gradient, one, one, state, weights); });
  }

 private:
  Tensor random(at::IntArrayRef shape) const { return at::randn(shape, backend_.tensor_options()); }

  /// `bytes` are read or written for each element of `unit`.
  void report(const char* name, const Tensor& unit, int bytes, const std::function<void()>& work) const {
    const double seconds = stopwatch_.time(work);
    std::printf("%-26s %-18s %9.1f us %6.0f GB/s\n", name, c10::str(unit.sizes()).c_str(), seconds * 1e6,
                static_cast<double>(unit.numel()) * bytes / seconds / 1e9);
  }

  Stopwatch stopwatch_;
  ops::Backend backend_{stopwatch_.device(), {ops::Precision::kBf16}};
};

}  // namespace
}  // namespace blockdraft::bench

int main() {  // NOLINT(bugprone-exception-escape)
  const blockdraft::bench::Bench bench;
  bench.copy();
  for (const int64_t width : {5120, 4096, 1024}) bench.norm(width);
  bench.rope(32, 128, 128);
  bench.rope(8, 128, 128);
  bench.rope(24, 256, 64);
  for (const int64_t width : {17408, 3072}) bench.swiglu(width);
  for (const int64_t width : {5120, 34816}) bench.quantise(width);
  bench.cross_entropy(3840, 248320);
  bench.distillation(3840, 248320);
  bench.adamw(1 << 28);
}
