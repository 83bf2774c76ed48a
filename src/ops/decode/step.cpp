#include "ops/decode/step.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include "ops/launch.h"

namespace blockdraft::ops {

Tree chain(int64_t sequences, int64_t width, at::Device device, int32_t token) {
  TORCH_CHECK(width <= kPathLength, "A chain has at most ", kPathLength, " nodes, not ", width);
  const Tensor nodes = at::arange(kPathLength, at::device(device).dtype(at::kInt));
  const Tensor depths = nodes.narrow(0, 0, width);
  return {.tokens = at::full({sequences, width}, token, nodes.options()),
          .depths = depths.repeat({sequences, 1}),
          .paths = at::where(nodes <= depths.unsqueeze(1), nodes, -1).repeat({sequences, 1, 1})};
}

Tensor Step::positions() const { return (places.lengths.unsqueeze(1) + tree.depths).flatten(); }

Tensor Step::ancestry() const {
  const Tensor depths = tree.depths.to(at::kLong).unsqueeze(1).expand({-1, tree.width(), -1});
  return tree.paths.gather(2, depths) == at::arange(tree.width(), tree.depths.options());
}

kernels::Step Step::for_kernel() const {
  return {.sequences = dense(places.sequences),
          .lengths = dense(places.lengths),
          .depths = dense(tree.depths),
          .paths = dense(tree.paths),
          .batch_size = static_cast<int>(tree.sequences()),
          .width = static_cast<int>(tree.width())};
}

}  // namespace blockdraft::ops
