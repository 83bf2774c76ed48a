// decode TARGET DRAFTER PROMPT: prints the tokens and rounds of plain, chain and tree decoding. The prompt is in JSON.
// clang-format off
#include "decode/decoder.h"  // first, to show that it stands alone
// clang-format on

#include <cassert>
#include <iostream>

using namespace blockdraft;

namespace {

Json decode(const Target& target, const Speculation& speculation, const Prompt& prompt) {
  const ReplySettings settings{.max_new_tokens = 64, .stop_tokens = target.config().stop_tokens};
  Decoder decoder(target, speculation, settings, std::ssize(prompt.tokens));
  std::vector<int32_t> streamed;
  const Decoded decoded =
      decoder.decode(prompt, [&](Tokens tokens) { streamed.insert(streamed.end(), tokens.begin(), tokens.end()); });
  assert(streamed == decoded.reply.tokens && !decoded.reply.cut_off && decoded.seconds > 0);
  assert(decoder.decode(prompt).rounds == decoded.rounds);
  return {{"tokens", decoded.reply.tokens}, {"rounds", decoded.rounds}};
}

}  // namespace

int main(int /*count*/, char** arguments) {
  const auto backend = std::make_shared<ops::Backend>(at::kCPU, ops::BackendOptions{.kernels = ops::Kernels::kAuto});
  const Target target = Target::load(arguments[1], backend);
  const Drafter drafter = Drafter::load(arguments[2], target);
  assert(drafter.config().block_size == 4 && drafter.config().hidden == target.config().hidden);

  try {
    check_tree_budget(-1);
    assert(false);
  } catch (const UserError& error) {
    assert(std::string(error.what()).find("--tree-budget") != std::string::npos);
  }

  const Prompt prompt{.tokens = Json::parse(arguments[3]).get<std::vector<int32_t>>()};
  std::cout << Json{{"plain", decode(target, {}, prompt)},
                    {"chain", decode(target, {.drafter = &drafter, .tree_budget = kChain}, prompt)},
                    {"tree", decode(target, {.drafter = &drafter, .tree_budget = 7}, prompt)}}
            << '\n';
}
