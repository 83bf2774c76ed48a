#include "ops/packing.h"

#include "base/transfer.h"

namespace blockdraft::ops {

Packing packing_of(const std::vector<int64_t>& lengths, at::Device device) {
  std::vector<int32_t> positions;
  std::vector<int32_t> bounds{0};
  for (const int64_t length : lengths) {
    for (int32_t position = 0; position < length; ++position) positions.push_back(position);
    bounds.push_back(static_cast<int32_t>(positions.size()));
  }
  return {.positions = upload(positions, device), .row_bounds = upload(bounds, device)};
}

std::vector<RowSpan> rows_on_host(const Packing& packing) {
  const at::Tensor bounds = packing.row_bounds.cpu().contiguous();
  const auto* bound = bounds.const_data_ptr<int32_t>();
  TORCH_CHECK(bound[0] == 0 && bound[bounds.size(0) - 1] == packing.positions.size(0), "Rows must cover every token");
  std::vector<RowSpan> rows;
  for (int64_t row = 0; row + 1 < bounds.size(0); ++row) {
    if (bound[row + 1] > bound[row]) rows.push_back({.index = row, .begin = bound[row], .end = bound[row + 1]});
  }
  return rows;
}

}  // namespace blockdraft::ops
