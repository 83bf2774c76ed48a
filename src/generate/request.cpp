#include "generate/request.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace blockdraft {
namespace {

constexpr int64_t kMostNewTokens = 1 << 24;

}  // namespace

bool Reply::ends_with(int32_t token, const ReplySettings& settings) {
  tokens.push_back(token);
  if (std::ranges::count(settings.stop_tokens, token) > 0) return true;
  cut_off = std::ssize(tokens) >= settings.max_new_tokens;
  return cut_off;
}

void check_request(const TargetInfo& target, const std::vector<Prompt>& prompts, const ReplySettings& settings) {
  const Sampling& sampling = settings.sampling;
  require(settings.max_new_tokens >= 1 && settings.max_new_tokens <= kMostNewTokens,
          "--max-new-tokens must be from 1 to ", kMostNewTokens, ", not ", settings.max_new_tokens, ".");
  require(std::isfinite(sampling.temperature) && sampling.temperature >= 0,
          "--temperature must be finite and at least 0, not ", sampling.temperature, ".");
  require(sampling.top_k >= 0, "--top-k must be at least 0, not ", sampling.top_k, ".");
  require(sampling.top_p > 0 && sampling.top_p <= 1, "--top-p must be above 0 and at most 1, not ", sampling.top_p,
          ".");
  for (const Prompt& prompt : prompts) {
    require(!prompt.tokens.empty(), "A prompt is empty. The target needs at least one token to continue from.");
    for (const int32_t token : prompt.tokens) {
      require(token >= 0 && token < target.vocabulary, "A prompt holds the token id ", token,
              ", outside the target's vocabulary of 0 to ", target.vocabulary - 1, ". Use the target's own tokenizer.");
    }
  }
}

}  // namespace blockdraft
