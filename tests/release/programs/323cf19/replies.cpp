// replies TARGET PROMPTS: prints the target's greedy replies. Prompts and replies are JSON lists of lists of token ids.
// clang-format off
#include "decode/replies.h"  // first, to show that it stands alone
// clang-format on

#include <cassert>
#include <iostream>

using namespace blockdraft;

int main(int /*count*/, char** arguments) {
  const ops::BackendOptions options{
      .precision = ops::Precision::kFp32, .kernels = ops::Kernels::kTwins, .cache_folder = Path("cache")};
  const ops::SharedBackend backend = std::make_shared<const ops::Backend>(at::kCPU, options);
  assert(ops::parse_kernels("twins") == ops::Kernels::kTwins);
  assert(ops::parse_kernels("portable") == ops::Kernels::kPortable);
  assert(ops::parse_precision("bf16", backend->device()) == ops::Precision::kBf16);
  assert(ops::name_of(ops::Precision::kFp8) == "fp8" && backend->precision() == options.precision);

  const Target target = Target::load(arguments[1], backend, std::nullopt, no_progress);
  assert(target.backend() == backend && target.config().layers == TargetConfig::read(arguments[1]).layers);

  std::vector<Prompt> prompts;
  for (const auto& tokens : Json::parse(arguments[2]).get<TokenLists>()) {
    prompts.push_back({.tokens = tokens, .key = prompts.size()});
  }
  const ReplySettings settings{.max_new_tokens = 64,
                               .stop_tokens = target.config().stop_tokens,
                               .sampling = Sampling{.temperature = 0, .top_k = 0, .top_p = 1, .seed = 0}};
  check_request(target.config(), prompts, settings);

  TokenLists replies(prompts.size());
  const OnReply keep = [&](int64_t index, Reply reply) {
    assert(!reply.cut_off);
    replies.at(index) = std::move(reply.tokens);
  };
  int steps = 0;
  generate_replies(target, prompts, settings, keep, Batching{.max_sequences = 2, .on_step = [&] { ++steps; }});
  assert(steps > 0 && !backend->paths().empty());

  try {
    generate_replies(target, {Prompt{.tokens = {1000}}}, settings, keep);
    assert(false);
  } catch (const UserError& error) {
    assert(std::string(error.what()).find("1000") != std::string::npos);
  }
  std::cout << Json(replies) << '\n';
}
