// A checkpoint's file: as it is, which the checksum all but always refuses, and then saved with a checksum that holds.
#include "train/checkpoint/checkpoint.h"

#include <ATen/ops/zeros.h>

#include "fuzz/input.h"

void blockdraft::fuzz::parse(std::string_view input, const Path& folder) {
  const Checkpoints checkpoints(folder);
  std::filesystem::create_directory(folder / "step-00000002");
  const Path file = write(folder / "step-00000002/part-0-of-1.safetensors", input);
  NamedTensors tensors;
  try {
    tensors = read_safetensors(file).tensors;
  } catch (const UserError&) {
    tensors.clear();
  }
  for (const int64_t rank : {0, 1}) checkpoints.save(1, {.tensors = tensors, .rank = rank, .workers = 2});

  const int64_t step = checkpoints.recover([](const std::string& /*warning*/) {});
  const NamedTensors state{{"scalar", at::zeros({})}, {"vector", at::zeros({3})}};
  checkpoints.restore(step, {.tensors = state, .rank = 1, .workers = 3, .whole = input.size() % 2 == 1});
}
