#include "generate/replies.h"

#include "base/arithmetic.h"
#include "generate/scheduler.h"

namespace blockdraft {
namespace {

constexpr double kStepSeconds = 0.05;
/// Until replies have ended they are taken to be this long. The guess weighs as much as that many real ones, since the
/// first to end are the short ones.
constexpr int64_t kAssumedReplyTokens = 1024;
constexpr int64_t kWeightOfAssumption = 1024;

/// Beside the prompts that run, some wait for the places that come free.
int64_t with_waiting(int64_t places) { return places + places / 3; }

}  // namespace

int64_t Batching::step_width() const { return drafter != nullptr ? drafter->config().drafts() + 1 : 1; }

/// Sizes the caches for the prompts that it has seen, and makes them anew if those come to differ by far.
class ReplyBatch::Group {
 public:
  Group(const Target& target, ReplySettings settings, Batching batching, int64_t groups)
      : target_(target),
        settings_(std::move(settings)),
        batching_(std::move(batching)),
        device_(target.backend()->device()),
        limits_(BatchLimits::on(device_, groups)),
        costs_(target.config(), drafter_config(), target.backend()->precision()),
        streams_(target.new_streams()) {
    check_request(target.config(), {}, settings_);
    if (batching_.max_sequences > 0) limits_.sequences = ceil_div(batching_.max_sequences, groups);
    synchronize(current_stream(device_));
    const std::scoped_lock alone(*batching_.exclusive);
    room_ = CacheRoom(target, drafter_config(), limits_.prefill_tokens, groups);
  }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  ~Group() {
    try {
      free_caches();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed said so in `step`
    }
  }

  /// Whether the sequence goes on from a reply that is in the caches.
  bool continues_a_reply(const Sequence& sequence) { return scheduler_ && scheduler_->continues_a_reply(sequence); }

  void add(SharedSequence sequence) {
    // Two steps can be in flight beyond a reply's end.
    const int64_t tokens = std::ssize(sequence->tokens) + settings_.max_new_tokens;
    const int64_t longest = tokens + 2 * batching_.step_width();
    room_.require_for(fit_batch(costs_, {1, longest, longest, tree_nodes(1), limits_.prefill_tokens}, 0).caches,
                      tokens);
    longest_ = std::max(longest_, longest);
    prompt_tokens_ += std::ssize(sequence->tokens);
    ++added_;
    may_need_new_caches_ = true;
    most_pending_ = std::max(most_pending_, pending());
    const bool goes_first = continues_a_reply(*sequence);
    queue_.waiting.insert(goes_first ? queue_.waiting.begin() : queue_.waiting.end(), std::move(sequence));
  }

  int64_t pending() const { return added_ - answered_; }
  const BatchCounts& counts() const { return queue_.counts; }
  const ReplySettings& settings() const { return settings_; }
  const TargetConfig& config() const { return target_.config(); }

  int64_t wanted() const {
    const int64_t running = added_ > 0 ? size_for(limits_.sequences).sequences : limits_.sequences;
    return std::max<int64_t>(with_waiting(running) - pending(), 0);
  }

  /// Enqueues a pass, and reads the one before it.
  void advance() {
    if (pending() == 0) return;
    const StreamsGuard guard(streams_);
    if (!queue_.waiting.empty() && may_need_new_caches_) {
      fit_caches();
      may_need_new_caches_ = false;
    }
    if (queue_.ended.empty()) scheduler_->advance(most_running());
  }

  void take_answers(std::vector<Answer>& answers) {
    for (const SharedSequence& sequence : std::exchange(queue_.ended, {})) {
      ++answered_;
      may_need_new_caches_ = true;
      reply_tokens_ += std::ssize(sequence->reply.tokens);
      answers.push_back({sequence->id, std::move(sequence->reply)});
    }
  }

 private:
  const DrafterConfig* drafter_config() const {
    return batching_.drafter != nullptr ? &batching_.drafter->config() : nullptr;
  }

  int64_t tree_nodes(int64_t sequences) const {
    const int64_t width = batching_.step_width();
    return width > 1 ? std::min(limits_.tree_nodes, padded_size(sequences) * width) : 0;
  }

  /// Replies of one length end together, and a few prompts that were left over would then each bear much of the cost of
  /// reading the weights. So a job of little more than one batch starts with half of its prompts, until a reply ends.
  int64_t most_running() const {
    const int64_t places = scheduler_->size().sequences;
    const bool leaves_few = answered_ == 0 && places < added_ && added_ < with_waiting(places);
    return leaves_few ? ceil_div(added_, 2) : places;
  }

  int64_t least_in_windows() const { return least_window_pages(longest_, costs_.window, limits_.prefill_tokens); }

  BatchSize size_for(int64_t sequences) const {
    const int64_t assumed = std::min(settings_.max_new_tokens, kAssumedReplyTokens);
    const int64_t reply = (reply_tokens_ + assumed * kWeightOfAssumption) / (answered_ + kWeightOfAssumption);
    const BatchDemand demand{.sequences = sequences,
                             .longest = longest_,
                             .mean = prompt_tokens_ / added_ + reply,
                             .tree_nodes = tree_nodes(sequences),
                             .pass_tokens = limits_.prefill_tokens,
                             .mean_reply = reply};
    BatchSize size = fit_batch(costs_, demand, limits_.cache_bytes, room_);
    if (batching_.max_pages > 0) {
      CacheSize& caches = size.caches;
      caches.pages = std::max(std::min(caches.pages, batching_.max_pages), least_pages(longest_));
      caches.window_pages = std::max(std::min(caches.window_pages, batching_.max_pages), least_in_windows());
    }
    return size;
  }

  void fit_caches() {
    BatchSize size = size_for(std::min(padded_size(most_pending_), limits_.sequences));
    // Without the places to spare, all the prompts may still fit.
    if (size.sequences < most_pending_) size = size_for(std::min(most_pending_, limits_.sequences));
    if (scheduler_) {
      const BatchSize& now = scheduler_->size();
      const auto is_far_above = [](int64_t one, int64_t other) { return 2 * one > 3 * other; };
      const bool holds_longest = least_pages(longest_) <= std::min(now.caches.pages, now.caches.pages_per_sequence) &&
                                 least_in_windows() <= now.caches.window_pages;
      if (holds_longest && !is_far_above(size.sequences, now.sequences) &&
          !is_far_above(size.caches.pages, now.caches.pages))
        return;
      scheduler_->vacate();
      free_caches();
    }
    scheduler_.emplace(target_, settings_, batching_, size, queue_);
  }

  void free_caches() {
    {
      const OnStreams finished(streams_);
    }
    const std::scoped_lock alone(*batching_.exclusive);
    scheduler_.reset();
    release_cached_memory(device_);
  }

  const Target& target_;
  ReplySettings settings_;
  Batching batching_;
  at::Device device_;
  BatchLimits limits_;
  CacheCosts costs_;
  std::vector<c10::Stream> streams_;
  CacheRoom room_;
  bool may_need_new_caches_ = false;  // since what they are sized for has changed

  int64_t added_ = 0;
  int64_t answered_ = 0;
  int64_t most_pending_ = 0;
  int64_t longest_ = 0;
  int64_t prompt_tokens_ = 0;
  int64_t reply_tokens_ = 0;  // of those answered

  BatchQueue queue_;
  std::optional<Scheduler> scheduler_;
};

ReplyBatch::ReplyBatch(const Target& target, const ReplySettings& settings, const Batching& batching) {
  const auto groups = std::ssize(target.stages());
  while (std::ssize(groups_) < groups) groups_.push_back(std::make_unique<Group>(target, settings, batching, groups));
}

ReplyBatch::~ReplyBatch() = default;

void ReplyBatch::add(int64_t id, Prompt prompt) {
  const ReplySettings& settings = groups_.front()->settings();
  check_request(groups_.front()->config(), {prompt}, settings);
  auto sequence = std::make_shared<Sequence>(id, settings.sampling.key_for(prompt.key), std::move(prompt.tokens));
  const auto cost = [&](const std::unique_ptr<Group>& group) {
    return std::pair(!group->continues_a_reply(*sequence), group->pending());
  };
  Group& group = **std::ranges::min_element(groups_, {}, cost);
  group.add(std::move(sequence));
}

int64_t ReplyBatch::wanted() const {
  int64_t wanted = 0;
  for (const auto& group : groups_) wanted += group->wanted();
  return wanted;
}

int64_t ReplyBatch::pending() const {
  int64_t pending = 0;
  for (const auto& group : groups_) pending += group->pending();
  return pending;
}

BatchCounts ReplyBatch::counts() const {
  BatchCounts all;
  for (const auto& group : groups_) {
    const BatchCounts& counts = group->counts();
    all.tokens_written += counts.tokens_written;
    all.prefilled_tokens += counts.prefilled_tokens;
    all.reused_tokens += counts.reused_tokens;
    all.preemptions += counts.preemptions;
    all.speculative_steps += counts.speculative_steps;
  }
  return all;
}

std::vector<ReplyBatch::Answer> ReplyBatch::step() {
  std::vector<Answer> answers;
  for (const double end = now_seconds() + kStepSeconds; pending() > 0 && answers.empty();) {
    for (const auto& group : groups_) {
      group->advance();
      group->take_answers(answers);
    }
    if (now_seconds() > end) break;
  }
  return answers;
}

void generate_replies(const Target& target, const std::vector<Prompt>& prompts, const ReplySettings& settings,
                      const OnReply& on_reply, const Batching& batching) {
  ReplyBatch batch(target, settings, batching);
  for (int64_t index = 0; index < std::ssize(prompts); ++index) batch.add(index, prompts[index]);
  for (; batch.pending() > 0; batching.on_step()) {
    for (auto& [index, reply] : batch.step()) on_reply(index, std::move(reply));
  }
}

}  // namespace blockdraft
