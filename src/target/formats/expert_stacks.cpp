#include "target/formats/expert_stacks.h"

#include <array>
#include <optional>

#include "base/error.h"
#include "target/formats/fp8_blocks.h"

namespace blockdraft {
namespace {

/// One of the tensors of a stack.
struct Part {
  std::string_view suffix;  // of its name
  std::string_view apart;   // its name within an expert's module
  int64_t dims;
};

constexpr auto kParts = std::to_array<Part>({{"", "weight", 3},
                                             {"_scale_inv", "weight_scale_inv", 3},
                                             {"_blocks", "weight_packed", 4},
                                             {"_packed", "weight_packed", 3},
                                             {"_scale", "weight_scale", 3},
                                             {"_scales", "weight_scale", 3},
                                             {"_bias", "bias", 2}});

struct Stack {
  std::string stem;  // up to "experts."
  Part part;
  std::vector<std::string_view> modules;  // whose rows each expert has
};

std::optional<Stack> stack_named(const std::string& name) {
  const std::string stem = name.substr(0, name.rfind('.') + 1);
  if (!stem.ends_with(".experts.")) return {};
  for (const Part& part : kParts) {
    if (name == concat(stem, "gate_up_proj", part.suffix)) return Stack{stem, part, {"gate_proj", "up_proj"}};
    if (name == concat(stem, "down_proj", part.suffix)) return Stack{stem, part, {"down_proj"}};
  }
  return {};
}

NamedTensors without_module(const NamedTensors& tensors, std::string_view module, const std::string& origin) {
  const std::string within = concat(".", module, "experts.");
  NamedTensors renamed;
  for (const auto& [name, tensor] : tensors) {
    const size_t at = name.find(within);
    const std::string plain = at == std::string::npos ? name : std::string(name).erase(at + 1, module.size());
    require(renamed.emplace(plain, tensor).second, origin, plain, " is stored under two names. Save the model again.");
  }
  return renamed;
}

}  // namespace

void unstack_experts(NamedTensors& tensors, const WeightMap& map, const std::string& origin) {
  tensors = without_module(tensors, map.around_experts, origin);
  const NamedTensors stored = tensors;
  for (const auto& [name, tensor] : stored) {
    const std::optional<Stack> stack = stack_named(name);
    if (!stack) continue;
    const auto& [stem, part, modules] = *stack;
    const auto count = std::ssize(modules);
    require(tensor.dim() == part.dims && tensor.numel() > 0, origin, name, " is not a stack of experts.");
    Tensor rows = part.dims == 4 ? tensor.flatten(2) : tensor;
    if (part.apart == "weight") {
      if (map.interleaved_experts) rows = rows.transpose(1, 2);
      const bool in_blocks = stored.contains(name + "_scale_inv") && !map.interleaved_experts;
      require(in_blocks ? count == 1 || rows.size(1) % (count * kFp8Block.rows) == 0 : rows.element_size() > 1, origin,
              name, " holds experts that are stacked in a layout that is not implemented.");
    }
    for (int64_t expert = 0; expert < rows.size(0); ++expert) {
      for (int64_t i = 0; i < count; ++i) {
        tensors[concat(stem, expert, ".", modules[i], ".", part.apart)] =
            map.interleaved_experts ? rows[expert].slice(0, i, {}, count) : rows[expert].tensor_split(count)[i];
      }
    }
    tensors.erase(name);
  }
}

}  // namespace blockdraft
