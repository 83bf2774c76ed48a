// What `eval` measures on.
#pragma once

#include "eval/statistics.h"
#include "generate/request.h"

namespace blockdraft {

using Rounds = std::vector<ReplyRounds>;  // of each reply

/// A reply's first token comes from the prefill.
inline bool has_rounds(const Reply& reply) { return reply.tokens.size() > 1; }

struct EvalPrompts {
  std::vector<Prompt> prompts;
  std::vector<std::string> sources;  // a name for each prompt
  std::vector<Reply> replies;        // to each prompt. If there are none, the target writes them

  /// An entry for each prompt, with no rounds yet.
  Rounds blank_rounds() const {
    Rounds blank;
    for (size_t i = 0; i < prompts.size(); ++i) {
      blank.push_back({.source = sources.at(i), .reply_start = std::ssize(prompts[i].tokens)});
    }
    return blank;
  }
};

}  // namespace blockdraft
