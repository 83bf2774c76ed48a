// Everything that a user can say about a run. This is the one declaration: flags, help and config files derive from it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace blockdraft {

/// A setting that is left empty follows from the target, the data or the machine.
struct TrainSettings {
  template <class T>
  using List = std::optional<std::vector<T>>;

  std::string target;  // a folder
  std::string out;
  std::optional<std::string> device;
  std::optional<std::string> precision;
  std::string kernels = "auto";
  int64_t seed = 0;
  std::optional<std::string> cache_dir;

  std::optional<std::string> arch;
  std::optional<std::string> init;
  std::optional<int64_t> layers;
  std::optional<int64_t> block_size;
  std::optional<int64_t> window;
  List<int64_t> full_layers;
  std::optional<std::string> causal;
  List<int64_t> taps;
  std::optional<int64_t> mask_token_id;
  std::optional<int64_t> mlp_width;

  std::optional<int64_t> steps;
  double epochs = 6;
  int64_t batch_tokens = 4096;
  std::optional<int64_t> anchors;
  std::optional<int64_t> accumulate;
  std::string loss = "ce";
  std::optional<std::string> weighting;
  std::optional<double> gamma;
  std::string optimizer = "adamw";
  double lr = 6e-4;
  double warmup = 0.04;
  double weight_decay = 0;
  double clip = 1;

  double held_out = 0.02;
  int64_t eval_prompts = 128;
  std::optional<int64_t> eval_tokens;
  std::optional<int64_t> eval_every;
  std::optional<int64_t> save_every;
  int64_t keep_checkpoints = 3;

  List<std::string> target_devices;
  List<std::string> drafter_devices;
  int64_t sync_every = 1;
  std::optional<int64_t> chunk_anchors;
  std::optional<int64_t> head_rows;
  std::string cache_features = "none";
  bool graphs = true;
  bool deterministic = true;
  bool host_staging = false;
  double stall_timeout = 900;

  /// Refuses unknown keys. A list may also be a string of entries between commas, or "none".
  static TrainSettings from_json(const Json& values);
  Json to_json() const;
  /// Those that shape the result, and so must not change when a run resumes.
  Json identity() const;
  /// Refuses values that are out of range.
  void validate() const;

  /// The name, type, default, group and help of each setting that `train` alone has.
  static Json schema();
};

/// "--batch-tokens" for "batch_tokens".
std::string flag_of(std::string setting);

}  // namespace blockdraft
