// `doctor` on emulated kernels, of which one is wrong: the definition here takes the place of the library's.
#include <cstring>

#include <cuda_bf16.h>
#include <gtest/gtest.h>

#include "kernels/rowwise/swiglu.h"
#include "tools/doctor/op_checks.h"

namespace blockdraft {

/// It forgets the activation, and returns the gate.
void kernels::run(const SwiGlu& arguments, Stream /*stream*/) {
  for (int64_t row = 0; row < arguments.rows; ++row) {
    std::memcpy(arguments.out + row * arguments.width, arguments.gate_up + 2 * row * arguments.width,
                arguments.width * sizeof(Bf16));
  }
}

TEST(Doctor, RunsAKernelForEveryOpAndNamesOnlyTheWrongOne) {
  std::vector<std::string> failed;
  for (const doctor::Check& check : doctor::check_ops(at::kCPU)) {
    if (!check.passed) failed.push_back(check.name);
    EXPECT_EQ(check.detail.find("plain ATen"), std::string::npos) << check.name << ": " << check.detail;
    EXPECT_EQ(check.passed, check.name != "swiglu on cpu") << check.name << ": " << check.detail;
  }
  EXPECT_EQ(failed, std::vector<std::string>{"swiglu on cpu"});
}

}  // namespace blockdraft
