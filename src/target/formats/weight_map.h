// How a family's checkpoints differ from the names and layouts that the layers ask for.
#pragma once

#include <span>
#include <string_view>

namespace blockdraft {

struct WeightMap {
  std::span<const std::string_view> skipped;  // what the names of the tensors that text does not need begin with
  std::string_view wrapper;                   // may come before every name of the language model, its head's too
  std::string_view around_experts;            // a module that some checkpoints put them in, such as "moe."
  /// Stacked experts have their gate and up rows in turn, and unless they are quantised each matrix is transposed.
  bool interleaved_experts = false;
};

}  // namespace blockdraft
