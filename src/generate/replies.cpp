#include "generate/replies.h"

#include "generate/scheduler.h"

namespace blockdraft {
namespace {

constexpr double kStepSeconds = 0.05;
/// Until replies have ended they are taken to be this long. The guess weighs as much as that many real ones, since the
/// first to end are the short ones.
constexpr int64_t kAssumedReplyTokens = 1024;
constexpr int64_t kWeightOfAssumption = 1024;

}  // namespace

int64_t Batching::step_width() const { return drafter != nullptr ? drafter->config().drafts() + 1 : 1; }

/// Sizes the caches for the prompts that it has seen, and makes them anew if those come to differ by far.
class ReplyBatch::State {
 public:
  State(const Target& target, ReplySettings settings, Batching batching)
      : target_(target),
        settings_(std::move(settings)),
        batching_(std::move(batching)),
        device_(target.backend()->device()),
        limits_(BatchLimits::on(device_)),
        costs_(target.config(), batching_.drafter != nullptr ? &batching_.drafter->config() : nullptr,
               target.backend()->precision()),
        stream_(new_stream(device_)) {
    check_request(target.config(), {}, settings_);
    if (batching_.max_sequences > 0) limits_.sequences = batching_.max_sequences;
    synchronize(current_stream(device_));
    const std::scoped_lock alone(*batching_.exclusive);
    room_ = room_for_caches(target, limits_.prefill_tokens);
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    try {
      free_caches();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed said so in `step`
    }
  }

  void add(int64_t id, Prompt prompt) {
    check_request(target_.config(), {prompt}, settings_);
    // Two steps can be in flight beyond a reply's end.
    const int64_t tokens = std::ssize(prompt.tokens) + settings_.max_new_tokens;
    const int64_t longest = tokens + 2 * batching_.step_width();
    require_room(costs_.of(fit_batch(costs_, {1, longest, longest, tree_nodes(1), limits_.prefill_tokens}, 0).caches),
                 room_, tokens);
    longest_ = std::max(longest_, longest);
    prompt_tokens_ += std::ssize(prompt.tokens);
    ++added_;
    most_pending_ = std::max(most_pending_, pending());
    auto sequence = std::make_shared<Sequence>(id, settings_.sampling.key_for(prompt.key), std::move(prompt.tokens));
    const bool goes_first = scheduler_ && scheduler_->continues_a_reply(*sequence);
    queue_.waiting.insert(goes_first ? queue_.waiting.begin() : queue_.waiting.end(), std::move(sequence));
  }

  int64_t pending() const { return added_ - answered_; }
  const BatchCounts& counts() const { return queue_.counts; }

  int64_t wanted() const {
    const int64_t running = added_ > 0 ? size_for(limits_.sequences).sequences : limits_.sequences;
    return std::max<int64_t>(running + running / 4 - pending(), 0);  // some wait, for the places that come free
  }

  std::vector<Answer> step() {
    const c10::StreamGuard guard(stream_);
    if (!queue_.waiting.empty()) fit_caches();
    const double end = now_seconds() + kStepSeconds;
    while (pending() > 0 && queue_.ended.empty()) {
      scheduler_->advance();
      if (now_seconds() > end) break;
    }
    std::vector<Answer> answers;
    for (const SharedSequence& sequence : std::exchange(queue_.ended, {})) {
      ++answered_;
      reply_tokens_ += std::ssize(sequence->reply.tokens);
      answers.push_back({sequence->id, std::move(sequence->reply)});
    }
    return answers;
  }

 private:
  int64_t tree_nodes(int64_t sequences) const {
    const int64_t width = batching_.step_width();
    return width > 1 ? std::min(limits_.tree_nodes, padded_size(sequences) * width) : 0;
  }

  int64_t least_in_windows() const { return least_window_pages(longest_, costs_.window, limits_.prefill_tokens); }

  BatchSize size_for(int64_t sequences) const {
    const int64_t assumed = std::min(settings_.max_new_tokens, kAssumedReplyTokens);
    const int64_t reply = (reply_tokens_ + assumed * kWeightOfAssumption) / (answered_ + kWeightOfAssumption);
    BatchSize size = fit_batch(
        costs_, {sequences, longest_, prompt_tokens_ / added_ + reply, tree_nodes(sequences), limits_.prefill_tokens},
        std::min(room_, limits_.cache_bytes));
    if (batching_.max_pages > 0) {
      CacheSize& caches = size.caches;
      caches.pages = std::max(std::min(caches.pages, batching_.max_pages), least_pages(longest_));
      caches.window_pages = std::max(std::min(caches.window_pages, batching_.max_pages), least_in_windows());
    }
    return size;
  }

  void fit_caches() {
    const BatchSize size = size_for(std::min(padded_size(most_pending_), limits_.sequences));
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
      const OnStream finished(stream_);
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
  c10::Stream stream_;
  int64_t room_ = 0;

  int64_t added_ = 0;
  int64_t answered_ = 0;
  int64_t most_pending_ = 0;
  int64_t longest_ = 0;
  int64_t prompt_tokens_ = 0;
  int64_t reply_tokens_ = 0;  // of those answered

  BatchQueue queue_;
  std::optional<Scheduler> scheduler_;
};

ReplyBatch::ReplyBatch(const Target& target, ReplySettings settings, Batching batching)
    : state_(std::make_unique<State>(target, std::move(settings), std::move(batching))) {}
ReplyBatch::~ReplyBatch() = default;

void ReplyBatch::add(int64_t id, Prompt prompt) { state_->add(id, std::move(prompt)); }
int64_t ReplyBatch::wanted() const { return state_->wanted(); }
int64_t ReplyBatch::pending() const { return state_->pending(); }
const BatchCounts& ReplyBatch::counts() const { return state_->counts(); }
std::vector<ReplyBatch::Answer> ReplyBatch::step() { return state_->step(); }

void generate_replies(const Target& target, const std::vector<Prompt>& prompts, const ReplySettings& settings,
                      const OnReply& on_reply, const Batching& batching) {
  ReplyBatch batch(target, settings, batching);
  for (int64_t index = 0; index < std::ssize(prompts); ++index) batch.add(index, prompts[index]);
  for (; batch.pending() > 0; batching.on_step()) {
    for (auto& [index, reply] : batch.step()) on_reply(index, std::move(reply));
  }
}

}  // namespace blockdraft
