#include "generate/decoder.h"

#include <algorithm>

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "generate/batch_size.h"
#include "ops/decode/draft_tree.h"

namespace blockdraft {
namespace {

/// The anchor and its drafts.
int64_t chain_length(const Speculation& speculation) {
  return speculation.drafter != nullptr ? speculation.drafter->config().drafts() + 1 : 1;
}

CacheSize plan_caches(const Target& target, const Speculation& speculation, const ReplySettings& settings,
                      int64_t longest_prompt) {
  check_request(target.config(), {}, settings);
  check_tree_budget(speculation.tree_budget);
  const bool is_tree = speculation.tree_budget != kChain;
  require(speculation.drafter != nullptr || !is_tree, "--tree-budget needs a drafter. Name one with --drafter.");
  const int64_t block = chain_length(speculation);
  const int64_t width =
      is_tree ? ops::tree_width(speculation.tree_budget, block - 1, target.config().vocabulary) : block;
  const int64_t tokens = longest_prompt + settings.max_new_tokens;
  const int64_t overrun = block + std::max(width, block);  // a round may run past the end
  const int64_t pass_tokens =
      std::max(std::min(longest_prompt, BatchLimits::on(target.backend()->device()).prefill_tokens), width);
  const CacheSize size =
      CacheSize::for_one_sequence(target.config(), tokens + overrun, pass_tokens, width > 1 ? width : 0);
  const DrafterConfig* drafter = speculation.drafter != nullptr ? &speculation.drafter->config() : nullptr;
  CacheRoom(target, drafter, pass_tokens).require_for(size, tokens);
  return size;
}

Tensor zero(const ops::Backend& backend, at::ScalarType dtype) {
  return at::zeros({1}, backend.tensor_options().dtype(dtype));
}

}  // namespace

void check_tree_budget(int64_t budget) {
  require(budget >= 0 && budget <= ops::kMaxTreeBudget, "--tree-budget must be from 1 to ", ops::kMaxTreeBudget,
          ", or 0 for the chain, not ", budget, ".");
}

Decoder::Decoder(const Target& target, const Speculation& speculation, ReplySettings settings, int64_t longest_prompt)
    : config_(target.config()),
      backend_(*target.backend()),
      settings_(std::move(settings)),
      tree_budget_(speculation.tree_budget),
      longest_prompt_(longest_prompt),
      size_(plan_caches(target, speculation, settings_, longest_prompt)),
      target_(target, size_,
              speculation.drafter != nullptr ? speculation.drafter->config().taps : std::vector<int64_t>()),
      places_{.sequences = zero(backend_, at::kInt),
              .lengths = zero(backend_, at::kInt),
              .page_table = target_.page_table()},
      chain_(ops::chain(1, chain_length(speculation), backend_.device())),
      key_(zero(backend_, at::kLong)),
      anchor_(zero(backend_, at::kInt)),
      emitted_(at::full({ops::kPathLength}, -1, anchor_.options())),
      streams_(target.new_streams()),
      round_(target.backends(), new_graph_pool(backend_.device()), [this](const Graph::Switch& on_switch) {
        drafter_ ? speculative_round(on_switch) : plain_round(on_switch);
      }) {
  if (speculation.drafter != nullptr) drafter_.emplace(*speculation.drafter, size_);
  for (HostCopy& copy : host_copies_) copy.tokens = host_buffer({ops::kPathLength}, at::kInt, backend_.device());
  if (backend_.device().is_cpu()) return;
  // Two rounds on an empty context, so that tuning and capture are over before any round is timed.
  const OnStreams own(streams_);
  for (int i = 0; i < 2; ++i) {
    places_.lengths.zero_();
    round_.run();
  }
}

Decoded Decoder::decode(const Prompt& prompt, const std::function<void(Tokens)>& on_tokens) {
  check_request(config_, {prompt}, settings_);
  TORCH_CHECK(std::ssize(prompt.tokens) <= longest_prompt_, "The prompt is longer than the decoder was made for");
  const OnStreams own(streams_);
  Decoded decoded;
  bool ended = false;
  const auto take = [&](int64_t pass) {
    const Tokens emitted = receive(pass);
    int32_t count = 0;
    while (!ended && count < std::ssize(emitted)) ended = decoded.reply.ends_with(emitted[count++], settings_);
    on_tokens(emitted.first(count));
    return count;
  };

  prefill(prompt);
  send(0);
  take(0);
  const double start = now_seconds();
  const int64_t ahead = round_.is_captured() ? 1 : 0;
  for (int64_t pass = 1, enqueued = 0; !ended; ++pass) {
    while (enqueued < pass + ahead) {
      round_.run();
      send(++enqueued);
    }
    decoded.rounds.push_back(take(pass));
  }
  decoded.seconds = now_seconds() - start;
  return decoded;
}

void Decoder::prefill(const Prompt& prompt) {
  const int64_t most = BatchLimits::on(backend_.device()).prefill_tokens;
  Prefilled prefilled;
  for (int64_t start = 0; start < std::ssize(prompt.tokens); start += most) {
    const Chunk chunk{Tokens(prompt.tokens).subspan(start, std::min(most, std::ssize(prompt.tokens) - start)), 0,
                      static_cast<int32_t>(start)};
    prefilled = target_.prefill({&chunk, 1});
    if (drafter_) drafter_->remember(prefilled.taps, prefilled.tokens);
  }
  places_.lengths.fill_(std::ssize(prompt.tokens));
  key_.fill_(settings_.sampling.key_for(prompt.key));
  anchor_.copy_(choose(prefilled.logits, prefilled.last.lengths));
  emitted_.fill_(-1).narrow(0, 0, 1).copy_(anchor_);
}

void Decoder::plain_round(const Graph::Switch& on_switch) {
  const ops::Step step{.places = places_, .tree = {anchor_.unsqueeze(1), chain_.depths, chain_.paths}};
  anchor_.copy_(choose(target_.step(step, on_switch).logits, places_.lengths));
  emitted_.narrow(0, 0, 1).copy_(anchor_);
  places_.lengths.add_(1);
}

void Decoder::speculative_round(const Graph::Switch& on_switch) {
  const ops::Step step{.places = places_, .tree = propose()};
  const Stepped verified = target_.step(step, on_switch);
  const ops::Walk walk = ops::walk_tree(backend_, step.tree, choose(verified.logits, step.positions()));
  target_.keep(step, walk.paths, on_switch);
  // The host does not know the path's length, so the drafter always gets a whole block of features. The root's fill
  // the places past the path's end, which the next round overwrites.
  const Tensor nodes = walk.paths[0].narrow(0, 0, chain_.width()).clamp_min(0);
  drafter_->remember(verified.taps.index_select(0, nodes), places_);
  places_.lengths.add_(walk.counts);
  anchor_.copy_(walk.last);
  emitted_.copy_(walk.emitted[0]);
}

ops::Tree Decoder::propose() {
  const Tensor logits = drafter_->draft(anchor_, places_);
  if (tree_budget_ != kChain) return ops::grow_tree(backend_, anchor_, logits, tree_budget_);
  return {at::cat({anchor_, ops::greedy(backend_, logits)}).unsqueeze(0), chain_.depths, chain_.paths};
}

Tensor Decoder::choose(const Tensor& logits, const Tensor& positions) const {
  return ops::sample(backend_, logits, settings_.sampling, key_, positions);
}

void Decoder::send(int64_t pass) {
  HostCopy& copy = host_copies_[pass % host_copies_.size()];
  copy.tokens.copy_(emitted_, /*non_blocking=*/true);
  copy.arrived.record(streams_.front());
}

Tokens Decoder::receive(int64_t pass) const {
  const HostCopy& copy = host_copies_[pass % host_copies_.size()];
  copy.arrived.synchronize();
  const Tokens all(copy.tokens.const_data_ptr<int32_t>(), ops::kPathLength);
  return {all.begin(), std::ranges::find(all, -1)};
}

}  // namespace blockdraft
