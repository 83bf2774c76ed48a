#include "fuzz/input.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const blockdraft::testing::TemporaryFolder folder;
  try {
    blockdraft::fuzz::parse({reinterpret_cast<const char*>(data), size}, folder.path());
  } catch (const blockdraft::UserError&) {
    return 0;
  }
  return 0;
}
