// The target's attention: the forward kernels, instantiated with a causal mask over packed rows.
#include "kernels/attention/causal_attention.h"
#include "kernels/attention/wide_forward.cuh"

namespace blockdraft::kernels::attention {
namespace {

template <bool Quantises>
struct CausalMask {
  using Arguments = CausalAttention;
  static constexpr bool kQuantises = Quantises;

  __host__ __device__ static int query_tokens(const Arguments& args) { return args.tokens; }
  __device__ static const KeyValueHeads<const Bf16>& own_keys(const Arguments& args) { return args.context; }
  __device__ static float* log_sum_exp(const Arguments&) { return nullptr; }
  __device__ static const float* sinks(const Arguments& args) { return args.sinks; }

  __device__ static Visible seen_by_any(const Arguments& args, Span queries) {
    const int row_start = queries.first - args.positions[queries.first];
    return {.tokens = {max(row_start, queries.first + args.earlier - args.window + 1), queries.end + args.earlier},
            .slots = {}};
  }

  __device__ static Visible seen_by(const Arguments& args, int token) { return seen_by_any(args, {token, token + 1}); }
};

template <class Mask, int... Sizes>
void launch_for_head_size(const CausalAttention& args, Stream stream) {
  args.head_size == kWideHead ? launch_wide_forward<Mask>(args, stream) : launch_forward<Mask, Sizes...>(args, stream);
}

}  // namespace
}  // namespace blockdraft::kernels::attention

void blockdraft::kernels::run(const CausalAttention& arguments, Stream stream) {
  using namespace attention;
  if (arguments.quantised.values != nullptr) return launch_for_head_size<CausalMask<true>, 128, 256>(arguments, stream);
  launch_for_head_size<CausalMask<false>, 64, 128, 256>(arguments, stream);
}
