#include "ops/parallel.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>

namespace blockdraft::ops {

void for_each_in_parallel(int64_t count, const std::function<void(int64_t)>& work) {
  const at::Tensor items = at::arange(count);
  at::TensorIteratorConfig().add_const_input(items).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t columns, int64_t rows) {
        const int64_t first = *reinterpret_cast<const int64_t*>(data[0]);
        for (int64_t item = first; item < first + columns * rows; ++item) work(item);
      },
      /*grain_size=*/1);
}

}  // namespace blockdraft::ops
