// The requests that the engine makes of the servers that run a target. python/blockdraft/feature_server/ sends them.
#pragma once

#include "base/files.h"
#include "generate/replies.h"

namespace blockdraft {

/// Any thread may use it.
class ServerClient {
 public:
  struct Answer {
    std::string url;
    Path file;  // whole, and no longer locked
    // For a probe: the likeliest next tokens, and their log probabilities.
    std::vector<int64_t> likeliest;
    std::vector<float> logprobs;
  };

  virtual ~ServerClient() = default;

  virtual int64_t servers() const = 0;
  /// The most tokens that every server takes in one row.
  virtual int64_t longest_row() const = 0;
  /// Whether the servers give the input of the final norm besides the taps. Without it there are no logits.
  virtual bool gives_final_state() const = 0;

  // These two return at once, with the request's number.
  virtual int64_t request(Tokens row) = 0;
  virtual int64_t probe(Tokens row, int64_t server) = 0;
  virtual Answer wait(int64_t request) = 0;
  /// Deletes the file. The client does the same at its end for every request that is left.
  virtual void discard(int64_t request) = 0;

  /// As `generate_replies`. `on_step` is called now and then on this thread.
  virtual void generate(const std::vector<Prompt>& prompts, const ReplySettings& settings, const OnReply& on_reply,
                        const std::function<void()>& on_step) = 0;
};

}  // namespace blockdraft
