#include "tools/doctor/op_checks.h"

#include "base/units.h"
#include "ops/gemm/capabilities.h"
#include "tools/doctor/op_cases.h"

namespace blockdraft::doctor {
namespace {

// Of the error's norm, relative to the output's. They are about twice what rounding alone gives.
constexpr double kBf16Tolerance = 0.02;
constexpr double kFp8Tolerance = 0.1;

std::vector<OpCase> cases_for(at::Device device) {
  std::vector<OpCase> cases;
  for (const auto list : {layer_cases, mixer_cases, training_cases, decoding_cases}) {
    std::ranges::move(list(), std::back_inserter(cases));
  }
  if (device.is_cpu()) return cases;
  const DeviceInfo gpu = describe(device);
  std::erase_if(cases, [&](const OpCase& op) {
    return (op.kind == OpCase::kFp8 && !gpu.has_fp8()) ||
           (op.kind == OpCase::kFp8Blocks && !ops::keeps_fp8_blocks(gpu.capability));
  });
  return cases;
}

Outputs run_on(const ops::Backend& backend, const OpCase& op) {
  OpInputs draw(backend);
  Outputs outputs = op.run(backend, draw);
  for (Tensor& output : outputs) output = output.cpu();
  return outputs;
}

/// Throws if it is above the tolerance.
double largest_error(const Outputs& actual, const Outputs& expected, double tolerance) {
  double largest = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    const std::string output = concat("Output ", index + 1, " of ", expected.size());
    if (!expected[index].is_floating_point()) {
      const auto wrong = actual[index].ne(expected[index]).sum().item<int64_t>();
      require(wrong == 0, output, " differs from the reference's in ", wrong, " of ", expected[index].numel(),
              " places.");
      continue;
    }
    const Tensor reference = expected[index].to(at::kDouble);
    const auto error = actual[index].to(at::kDouble).sub(reference).norm().div(reference.norm()).item<double>();
    require(error <= tolerance, output, " is ", decimal(100 * error, 1),
            "% from the reference's, where rounding explains ", percent(tolerance), ".");
    largest = std::max(largest, error);
  }
  return largest;
}

std::string compare(const OpCase& op, const ops::Backend& tested) {
  const ops::Backend reference(at::kCPU, {ops::Precision::kFp32, ops::Kernels::kReference});
  tested.tuner()->freeze();  // so our own kernels run, even where a library would be faster
  const Outputs expected = run_on(reference, op);
  const double error =
      largest_error(run_on(tested, op), expected, op.kind == OpCase::kBf16 ? kBf16Tolerance : kFp8Tolerance);
  std::string detail = concat("error ", decimal(100 * error, 2), "%");
  for (const auto& [name, path] : tested.paths()) detail += concat("; ", name, ": ", path);
  return detail;
}

}  // namespace

Checks check_ops(at::Device device, const Progress& progress) {
  const std::vector<OpCase> cases = cases_for(device);
  const c10::StreamGuard guard(new_stream(device));  // as in a worker, since some faults spare the default stream
  Checks checks;
  for (const OpCase& op : cases) {
    const std::string name = concat(op.name, " on ", device);
    progress(name, std::ssize(checks), std::ssize(cases));
    bool fell_back = false;
    checks.push_back(run_check(name, [&] {
      const ops::Backend tested(device, {op.kind == OpCase::kFp8 ? ops::Precision::kFp8 : ops::Precision::kBf16});
      std::string detail = compare(op, tested);
      fell_back = device.is_cuda() && !tested.all_fused();
      return detail;
    }));
    if (!fell_back) checks.back().group = concat("ops on ", device);
  }
  return checks;
}

}  // namespace blockdraft::doctor
