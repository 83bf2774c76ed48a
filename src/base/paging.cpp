#include "base/paging.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace blockdraft {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kPieceBytes = size_t{8} << 20U;
constexpr size_t kReaders = 8;  // they mostly wait for the disk

void touch(Bytes piece) {
  const volatile std::byte* bytes = piece.data();
  for (size_t offset = 0; offset < piece.size(); offset += kPageBytes) static_cast<void>(std::byte{bytes[offset]});
}

}  // namespace

void page_in(std::span<const Bytes> parts) {
  std::vector<Bytes> pieces;
  for (const Bytes part : parts) {
    for (size_t offset = 0; offset < part.size(); offset += kPieceBytes) {
      pieces.push_back(part.subspan(offset, std::min(kPieceBytes, part.size() - offset)));
    }
  }
  std::atomic<size_t> next = 0;
  const auto read = [&] {
    for (size_t piece = next++; piece < pieces.size(); piece = next++) touch(pieces[piece]);
  };
  std::vector<std::jthread> helpers;
  for (size_t i = 1; i < std::min(kReaders, pieces.size()); ++i) helpers.emplace_back(read);
  read();
}

}  // namespace blockdraft
