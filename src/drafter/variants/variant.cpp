#include "drafter/variants/variant.h"

#include <algorithm>

#include <ATen/ops/_index_put_impl.h>

#include "drafter/variants/dflash2.h"
#include "drafter/variants/dspark.h"
#include "ops/gemm/gemm.h"

namespace blockdraft {

std::shared_ptr<const Variant> plain_dflash() { return std::make_shared<Variant>(); }

std::shared_ptr<const Variant> make_variant(const std::string& name, const Config& keys) {
  if (name == "dflash2") return make_dflash2(keys);
  if (name == "dspark") return make_dspark(keys);
  return name == "dflash" ? plain_dflash() : nullptr;
}

std::string variant_named_by(const std::vector<std::string>& architectures) {
  for (const char* name : {"dflash2", "dspark"}) {
    const std::vector<std::string> own = make_variant(name, {Json::object(), name})->architectures();
    if (std::ranges::find_first_of(architectures, own) != architectures.end()) return name;
  }
  return "dflash";
}

Tensor through_matrix(const ops::Backend& backend, const Tensor& grad_out, const Tensor& input, const Tensor& weights,
                      const Tensor& matrix, ops::Gradient& gradient) {
  ops::gemm(backend, {.left = {grad_out.t()},
                          .right = {input.mul(weights).to(input.dtype()).t()},
                          .out = gradient.sum,
                          .accumulate = gradient.begin_contribution()});
  Tensor grad = input.new_empty(input.sizes());
  ops::gemm(backend, {.left = {grad_out}, .right = {matrix.t()}, .out = grad});
  return grad;
}

// Each device has one of these two that uses no atomics.
void through_lookup(const Tensor& grad_rows, const Tensor& ids, ops::Gradient& gradient) {
  if (!gradient.begin_contribution()) gradient.sum.zero_();
  if (ids.is_cpu()) {
    gradient.sum.index_add_(0, ids, grad_rows);
  } else {
    at::_index_put_impl_(gradient.sum, c10::List<std::optional<Tensor>>{ids}, grad_rows, /*accumulate=*/true,
                         /*unsafe=*/true);
  }
}

}  // namespace blockdraft
