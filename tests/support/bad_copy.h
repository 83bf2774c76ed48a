#pragma once

#include "base/transfer.h"

namespace blockdraft::testing {

/// Reports success, but flips the bits of one word.
inline void bad_copy(c10::Stream stream, const at::Tensor& to, const at::Tensor& from) {
  copy_on(stream, to, from);
  to.view(-1)[to.numel() / 2].bitwise_not_();
}

}  // namespace blockdraft::testing
