#include "kernels/attention/forward.cuh"
#include "kernels/attention/causal_attention.h"

namespace blockdraft::kernels::attention {
namespace {

struct CausalMask {
  using Arguments = CausalAttention;

  __host__ __device__ static int slots(const Arguments& args) { return args.tokens; }
  __device__ static const KeyValueHeads<const Bf16>& own_keys(const Arguments& args) { return args.context; }
  __device__ static float* log_sum_exp(const Arguments&) { return nullptr; }

  __device__ static Visible seen_by_any(const Arguments& args, Span slots) {
    return {.tokens = {slots.first - args.positions[slots.first], slots.end}, .slots = {}};
  }

  __device__ static Visible seen_by(const Arguments& args, int slot) { return seen_by_any(args, {slot, slot + 1}); }
};

}  // namespace
}  // namespace blockdraft::kernels::attention

void blockdraft::kernels::run(const CausalAttention& arguments, Stream stream) {
  attention::launch_forward<attention::CausalMask, 64, 128, 256>(arguments, stream);
}
