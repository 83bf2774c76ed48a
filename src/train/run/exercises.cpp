#include "train/run/exercises.h"

#include <ATen/ops/full.h>

#include "base/checksum.h"
#include "base/safetensors.h"
#include "eval/eval_set.h"

namespace blockdraft {
namespace {

// The file's one tensor is [exercises, tokens] int32, with -1 after the end of each.
constexpr const char* kTensor = "tokens";
constexpr const char* kChecksum = "checksum";
constexpr int32_t kEnd = -1;

std::string checksum_of(const Tensor& texts) { return concat(std::hex, checksum(bytes_of(texts))); }

}  // namespace

void StoredExercises::load() {
  if (config_.copy_share == 0 || !std::filesystem::exists(path_)) return;
  TensorFile file = read_safetensors(path_);
  const Tensor& texts = file.tensors[kTensor];
  require(texts.defined() && texts.dim() == 2 && texts.scalar_type() == at::kInt &&
              texts.size(1) == exercise_tokens(config_.batch_tokens) && file.metadata[kChecksum] == checksum_of(texts),
          path_.string(), " is damaged. Delete it, and the target writes the exercises again.");
  for (const Tensor& text : texts.unbind()) {
    const Tokens all(text.const_data_ptr<int32_t>(), text.numel());
    texts_.emplace_back(all.begin(), std::ranges::find(all, kEnd));
  }
}

std::vector<int64_t> StoredExercises::missing(const Dataset& data, int64_t steps) const {
  std::vector<int64_t> numbers = data.exercises_in_first(steps * config_.accumulate);
  std::erase_if(numbers, [&](int64_t number) { return number < std::ssize(texts_) && !texts_[number].empty(); });
  return numbers;
}

void StoredExercises::write(const std::vector<int64_t>& numbers, const ReplyGenerator& generate,
                            const Progress& progress) {
  if (numbers.empty()) return;
  const int32_t mask = config_.drafter.mask_token;
  std::vector<int32_t> reserved = config_.target.named_tokens;
  if (std::ranges::count(reserved, mask) == 0) reserved.push_back(mask);
  std::vector<Prompt> prompts;
  prompts.reserve(numbers.size());
  for (const int64_t number : numbers) {
    prompts.push_back(
        {exercise_opening(number, config_.target.vocabulary, reserved, config_.seed), static_cast<uint64_t>(number)});
  }
  // A stop token ends no exercise, so that each has the length that was packed. The mask does, as no row may hold it.
  const int64_t length = exercise_tokens(config_.batch_tokens);
  const ReplySettings settings{.max_new_tokens = length - kOpeningTokens,
                               .stop_tokens = {mask},
                               .sampling = {.temperature = kExerciseTemperature, .seed = config_.seed}};
  const std::vector<Reply> replies = write_replies(generate, prompts, settings, "Writing copying exercises", progress);

  texts_.resize(std::max(std::ssize(texts_), std::ranges::max(numbers) + 1));
  for (size_t index = 0; index < numbers.size(); ++index) {
    std::vector<int32_t>& text = texts_[numbers[index]] = prompts[index].tokens;
    std::ranges::remove_copy(replies[index].tokens, std::back_inserter(text), mask);
  }
  const Tensor texts = at::full({std::ssize(texts_), length}, kEnd, at::kInt);
  for (int64_t number = 0; number < texts.size(0); ++number) {
    std::ranges::copy(texts_[number], texts[number].data_ptr<int32_t>());
  }
  write_safetensors(path_, {{kTensor, texts}}, {{"format_version", "1"}, {kChecksum, checksum_of(texts)}});
}

}  // namespace blockdraft
