#include "target/layers/sublayer.h"

namespace blockdraft {

Tensor project_output(const SublayerContext& context, const ops::Activation& x, const ops::Linear& layer) {
  if (!context.may_add_to_residual || !ops::adding_in_gemm_pays(context.backend, x.rows(), layer)) {
    return ops::linear(context.backend, x, layer);
  }
  ops::add_linear(context.backend, x, layer, context.residual);
  return {};
}

}  // namespace blockdraft
