#include "data/tables.h"

#include <algorithm>
#include <numeric>

#include <ATen/ops/empty.h>

#include "base/arithmetic.h"

namespace blockdraft {
namespace {

constexpr int64_t kAlignment = 4;  // elements, for 16-byte loads

std::array<int64_t, 8> table_sizes(const BatchShape& shape) {
  const int64_t slots = shape.anchors * shape.block_size;
  return {shape.tokens,  shape.tokens, shape.rows + 2, shape.anchors,
          shape.anchors, slots,        slots,          shape.anchors * shape.drafts()};
}

std::span<int32_t> values_of(const at::Tensor& table) {
  return {table.data_ptr<int32_t>(), static_cast<size_t>(table.numel())};
}

}  // namespace

BatchShape BatchShape::fitting(const PackedRows& rows, int64_t anchors, int64_t block_size, bool shifted) {
  return {std::max<int64_t>(std::ssize(rows.tokens), 1), rows.rows(), std::max<int64_t>(anchors, 1), block_size,
          shifted};
}

int64_t BatchShape::buffer_size() const {
  int64_t total = 0;
  for (const int64_t size : table_sizes(*this)) total += round_up(size, kAlignment);
  return total;
}

BatchTables::BatchTables(const at::Tensor& storage, const BatchShape& shape)
    : shape(shape), buffer(storage.narrow(0, 0, shape.buffer_size())) {
  const std::array tables{&tokens,
                          &packing.positions,
                          &packing.row_bounds,
                          &anchors.indices,
                          &anchors.row_starts,
                          &block_tokens,
                          &block_positions,
                          &labels};
  const auto sizes = table_sizes(shape);
  int64_t offset = 0;
  for (size_t i = 0; i < tables.size(); ++i) {
    *tables[i] = buffer.narrow(0, offset, sizes[i]);
    offset += round_up(sizes[i], kAlignment);
  }
  labels = labels.view({shape.anchors, shape.drafts()});
  anchors.block_size = shape.block_size;
}

void BatchTables::fill(const PackedRows& rows, std::span<const int32_t> anchor_indices, int32_t mask_token) const {
  TORCH_CHECK(std::ssize(rows.tokens) <= shape.tokens && rows.rows() <= shape.rows &&
                  std::ssize(anchor_indices) <= shape.anchors,
              "A micro-batch exceeds its tables");
  const auto end = static_cast<int32_t>(shape.tokens);
  std::ranges::fill(values_of(tokens), 0);
  std::ranges::copy(rows.tokens, values_of(tokens).begin());
  const auto bounds = values_of(packing.row_bounds);
  std::ranges::fill(bounds, end);
  std::ranges::copy(rows.bounds, bounds.begin());
  const auto positions = values_of(packing.positions);
  for (int64_t row = 0; row <= rows.rows(); ++row) {
    std::iota(positions.begin() + bounds[row], positions.begin() + bounds[row + 1], 0);
  }

  const auto indices = values_of(anchors.indices);
  const auto row_starts = values_of(anchors.row_starts);
  const auto slot_tokens = values_of(block_tokens);
  const auto slot_positions = values_of(block_positions);
  const auto slot_labels = values_of(labels);
  std::ranges::fill(indices, end);
  std::ranges::fill(row_starts, end);
  std::ranges::fill(slot_tokens, mask_token);
  std::ranges::fill(slot_positions, 0);
  std::ranges::fill(slot_labels, -1);
  const int64_t size = shape.block_size;
  for (int64_t block = 0; block < std::ssize(anchor_indices); ++block) {
    const int32_t anchor = anchor_indices[block];
    const int64_t row = rows.row_of(anchor);
    indices[block] = anchor;
    row_starts[block] = rows.bounds[row];
    slot_tokens[block * size] = rows.tokens[anchor];
    std::iota(&slot_positions[block * size], &slot_positions[block * size] + size, positions[anchor]);
    for (int64_t slot = 1; slot <= shape.drafts() && anchor + slot < rows.bounds[row + 1]; ++slot) {
      if (rows.trained[anchor + slot]) slot_labels[block * shape.drafts() + slot - 1] = rows.tokens[anchor + slot];
    }
  }
}

BatchTables blank_tables(const BatchShape& shape) {
  BatchTables tables(at::empty({shape.buffer_size()}, at::kInt), shape);
  tables.fill({}, {}, 0);
  return tables;
}

BatchTables make_tables(const PackedRows& rows, std::span<const int32_t> anchor_indices, int64_t block_size,
                        int32_t mask_token, at::Device device, bool shifted) {
  const BatchShape shape = BatchShape::fitting(rows, std::ssize(anchor_indices), block_size, shifted);
  const BatchTables host(at::empty({shape.buffer_size()}, at::kInt), shape);
  host.fill(rows, anchor_indices, mask_token);
  return {host.buffer.to(device), shape};
}

}  // namespace blockdraft
