#include "data/token_rows.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/random.h"
#include "data/watched_file.h"

namespace blockdraft {
namespace {

constexpr int64_t kBorrowedPromptTokens = 16;
constexpr int64_t kFullyHashedTokens = int64_t{1} << 24;
constexpr int64_t kSampledRows = 1024;

template <class Signed>
int64_t load(const Integers& integers, int64_t index) {
  Signed value = 0;
  std::memcpy(&value, static_cast<const Signed*>(integers.data) + index, sizeof value);
  return integers.is_signed ? int64_t{value} : static_cast<int64_t>(static_cast<std::make_unsigned_t<Signed>>(value));
}

void will_need(const Integers& integers, int64_t first, int64_t count) {
  if (integers.file) integers.file->prefetch(integers.position + first * integers.width, count * integers.width);
}

/// A view of `count` of the integers. Those of a file are read into `buffer`.
Integers in_memory(const Integers& integers, int64_t first, int64_t count, std::vector<std::byte>& buffer) {
  if (integers.file) {
    buffer.resize(count * integers.width);
    integers.file->read(integers.position + first * integers.width, buffer);
  }
  const auto* data =
      integers.file ? buffer.data() : static_cast<const std::byte*>(integers.data) + first * integers.width;
  return {data, count, integers.width, integers.is_signed};
}

}  // namespace

int64_t Integers::operator[](int64_t index) const {
  if (width == 4) return load<int32_t>(*this, index);
  if (width == 8) return load<int64_t>(*this, index);
  return width == 2 ? load<int16_t>(*this, index) : load<int8_t>(*this, index);
}

bool Row::has_anchor() const { return std::ranges::adjacent_find(trained, std::logical_and{}) != trained.end(); }

std::span<const int32_t> Row::prompt() const {
  const int64_t untrained = std::ranges::find(trained, 1) - trained.begin();
  return std::span(tokens).first(untrained > 0 ? untrained
                                               : std::min(kBorrowedPromptTokens, ceil_div(std::ssize(tokens), 2)));
}

TokenRows::TokenRows(std::vector<RowChunk> chunks, int64_t vocabulary)
    : chunks_(std::move(chunks)), vocabulary_(vocabulary) {
  for (const RowChunk& chunk : chunks_) {
    const auto rows = std::max<int64_t>(chunk.id_offsets.size - 1, 0);
    require(chunk.mask_offsets.size == chunk.id_offsets.size &&
                (chunk.conversations.size == 0 || chunk.conversations.size == rows),
            chunk.name, " is damaged: its columns differ in length.");
    chunk_starts_.push_back(size() + rows);
  }
}

TokenRows TokenRows::copy_of(const std::vector<Row>& rows, int64_t vocabulary, const std::string& name) {
  struct Columns {
    Row values;
    std::vector<int64_t> id_offsets{0};
    std::vector<int64_t> mask_offsets{0};
  };
  const auto columns = std::make_shared<Columns>();
  auto& ids = columns->values.tokens;
  auto& mask = columns->values.trained;
  for (const Row& row : rows) {
    ids.insert(ids.end(), row.tokens.begin(), row.tokens.end());
    mask.insert(mask.end(), row.trained.begin(), row.trained.end());
    columns->id_offsets.push_back(std::ssize(ids));
    columns->mask_offsets.push_back(std::ssize(mask));
  }
  return {{{.name = name,
            .ids = Integers::of(ids),
            .id_offsets = Integers::of(columns->id_offsets),
            .mask = Integers::of(mask),
            .mask_offsets = Integers::of(columns->mask_offsets),
            .owner = columns}},
          vocabulary};
}

std::pair<const RowChunk&, int64_t> TokenRows::locate(int64_t index) const {
  const auto chunk = std::ranges::upper_bound(chunk_starts_, index) - chunk_starts_.begin() - 1;
  return {chunks_.at(chunk), index - chunk_starts_[chunk]};
}

int64_t TokenRows::length(int64_t index) const {
  const auto [chunk, row] = locate(index);
  const auto extent = [&, row = row](const Integers& offsets, const Integers& values) {
    if (offsets[row] < 0 || offsets[row] > offsets[row + 1] || offsets[row + 1] > values.size) {
      refuse(describe(index), " is damaged: it lies outside its file.");
    }
    return offsets[row + 1] - offsets[row];
  };
  const int64_t ids = extent(chunk.id_offsets, chunk.ids);
  const int64_t flags = extent(chunk.mask_offsets, chunk.mask);
  if (ids != flags) refuse(describe(index), " has ", ids, " input_ids but ", flags, " loss_mask values.");
  return ids;
}

int64_t TokenRows::longest() const {
  int64_t most = 0;
  for (int64_t index = 0; index < size(); ++index) most = std::max(most, length(index));
  return most;
}

void TokenRows::prefetch(int64_t index, int64_t limit) const {
  const int64_t count = std::min(length(index), limit);
  const auto [chunk, row] = locate(index);
  will_need(chunk.ids, chunk.id_offsets[row], count);
  will_need(chunk.mask, chunk.mask_offsets[row], count);
}

Row TokenRows::read(int64_t index, int64_t limit) const {
  const auto [chunk, row] = locate(index);
  const int64_t count = std::min(length(index), limit);
  will_need(chunk.mask, chunk.mask_offsets[row], count);
  std::vector<std::byte> id_bytes;
  std::vector<std::byte> mask_bytes;
  const Integers ids = in_memory(chunk.ids, chunk.id_offsets[row], count, id_bytes);
  const Integers mask = in_memory(chunk.mask, chunk.mask_offsets[row], count, mask_bytes);
  Row result{std::vector<int32_t>(count), std::vector<uint8_t>(count)};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids[i];
    const int64_t flag = mask[i];
    if (id < 0 || id >= vocabulary_) {
      refuse(describe(index), " has the token id ", id, ", which is outside the target's vocabulary of ", vocabulary_,
             ". Prepare the data with this target's tokenizer.");
    }
    if (flag != 0 && flag != 1) refuse(describe(index), " has the loss_mask value ", flag, "; it must be 0 or 1.");
    result.tokens[i] = static_cast<int32_t>(id);
    result.trained[i] = static_cast<uint8_t>(flag);
  }
  return result;
}

uint64_t TokenRows::conversation(int64_t index) const {
  const auto [chunk, row] = locate(index);
  if (chunk.conversations.size == 0) return hash_tokens(read(index).prompt());
  return chunk.conversations[row];
}

bool TokenRows::continues_conversation(int64_t index) const {
  const auto has_column = [&](int64_t row) { return locate(row).first.conversations.size > 0; };
  return has_column(index - 1) && has_column(index) && conversation(index - 1) == conversation(index);
}

std::string TokenRows::describe(int64_t index) const {
  const auto [chunk, row] = locate(index);
  return concat("Row ", chunk.first_row + row + 1, " of ", chunk.name);
}

uint64_t TokenRows::fingerprint() const {
  uint64_t hash = 0;
  int64_t tokens = 0;
  for (int64_t index = 0; index < size(); ++index) {
    const int64_t count = length(index);
    hash = mix(hash, count);
    tokens += count;
  }
  const int64_t stride = tokens <= kFullyHashedTokens ? 1 : ceil_div(size(), kSampledRows);
  for (int64_t index = 0; index < size(); index += stride) prefetch(index);
  for (int64_t index = 0; index < size(); index += stride) {
    const Row row = read(index);
    for (size_t i = 0; i < row.tokens.size(); ++i) hash = mix(hash, int64_t{row.tokens[i]} * 2 + row.trained[i]);
  }
  return hash;
}

uint64_t hash_tokens(std::span<const int32_t> tokens) {
  uint64_t hash = 0;
  for (const int32_t token : tokens) hash = mix(hash, token);
  return hash;
}

}  // namespace blockdraft
