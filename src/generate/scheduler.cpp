#include "generate/scheduler.h"

#include "base/arithmetic.h"
#include "base/transfer.h"
#include "kernels/recurrent/gated_delta.h"

namespace blockdraft {
namespace {

constexpr int64_t kAdmitEvery = 16;
/// Each layer gathers the cached keys of a pass's chunks. This bounds them, unless one chunk alone has more.
constexpr int64_t kMostContextTokens = 1 << 17;
constexpr size_t kMostPassedOver = 64;  // prompts that wait for a prefix, before the search for others ends

}  // namespace

Scheduler::Scheduler(const Target& target, const ReplySettings& settings, const Batching& batching,
                     const BatchSize& size, BatchQueue& queue)
    : settings_(settings),
      queue_(queue),
      device_(target.backend()->device()),
      size_(size),
      width_(batching.step_width()),
      passes_(target, batching.drafter, size.caches, settings.sampling, *batching.exclusive),
      table_(size, passes_) {}

bool Scheduler::continues_a_reply(const Sequence& sequence) {
  const PrefixCache::Match match = table_.match(sequence);
  return match.text != nullptr && match.text->is_answered && match.usable == std::ssize(match.text->tokens);
}

void Scheduler::advance(int64_t most_running) {
  std::optional<Pass> next = enqueue(most_running);
  TORCH_CHECK(next || in_flight_ || queue_.waiting.empty(), "The caches cannot hold the first prompt that waits");
  if (const auto last = std::exchange(in_flight_, std::move(next))) read(*last);
}

void Scheduler::vacate() {
  if (const auto last = std::exchange(in_flight_, {})) read(*last);
  while (!table_.running().empty()) preempt(table_.running().back());
}

std::optional<Scheduler::Pass> Scheduler::enqueue(int64_t most_running) {
  const int64_t preempted = queue_.counts.preemptions;
  Pass pass{.sequences = make_room_to_step()};
  const int64_t stepping = std::ssize(pass.sequences);
  // A sequence that was pushed out may have a token in flight, which must be read before it starts again.
  const bool may_admit = queue_.counts.preemptions == preempted && (stepping == 0 || is_time_to_admit());
  const std::vector<Chunk> chunks = choose_chunks(may_admit ? most_running : 0, pass.sequences);
  if (pass.sequences.empty()) return {};
  pass.step_size = chunks.empty() ? passes_.step_size(stepping) : 0;
  pass.speculates = chunks.empty() && pass.step_size * width_ <= size_.caches.tree_nodes &&
                    queue_.gauge.next_step_speculates(pass.step_size);

  std::vector<PassRow> rows;
  for (const SharedSequence& sequence : pass.sequences) {
    StoredState& state = sequence->cached->state;
    if (pass.speculates) table_.settle(state);
    rows.push_back({state.place, state.deferred, sequence->key});
  }
  pass.begun = record_event(current_stream(device_));
  const Tensor tokens = chunks.empty() ? passes_.step(rows, pass.speculates) : passes_.prefill(rows, chunks);
  pass.tokens = tokens.contiguous().to(at::kCPU, at::kInt, /*non_blocking=*/true, /*copy=*/true);
  pass.done = record_event(current_stream(device_));

  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    Sequence& sequence = *pass.sequences[row];
    Sequence::Cached& cached = *sequence.cached;
    if (row >= stepping) {
      cached.length += std::ssize(chunks[row - stepping].tokens);
      table_.share_prefill(sequence);
    } else if (pass.speculates) {
      cached.length += width_;
    } else {
      ++cached.length;
      cached.state.deferred = ops::deferred_after_step(cached.state.deferred);
    }
    sequence.unread += sequence.is_prefilling() ? 0 : 1;
    if (sequence.is_prefilling()) pass.sequences[row].reset();
  }
  return pass;
}

/// A pass with chunks is no graph, so prompts wait until one place in `kAdmitEvery` is free. They then start until the
/// batch is full, however many passes that takes. A job's last prompts have no others to wait for.
bool Scheduler::is_time_to_admit() const {
  const int64_t free = table_.vacancies();
  return free * kAdmitEvery >= size_.sequences || last_pass_was_full_ || free >= std::ssize(queue_.waiting);
}

/// Returns the sequences that take a step. When pages run out, the newest sequences give theirs up.
std::vector<SharedSequence> Scheduler::make_room_to_step() {
  std::vector<SharedSequence> stepping;
  for (size_t index = 0; index < table_.running().size(); ++index) {
    const SharedSequence sequence = table_.running()[index];
    const bool is_complete = std::ssize(sequence->reply.tokens) + sequence->unread >= settings_.max_new_tokens;
    if (is_complete) continue;
    while (sequence->cached && !table_.grow(*sequence, width_)) preempt(table_.running().back());
    if (sequence->cached && !sequence->is_prefilling()) stepping.push_back(sequence);
  }
  return stepping;
}

/// Goes on with the prompts that are under way, and then starts others. Appends the chunks' sequences.
std::vector<Chunk> Scheduler::choose_chunks(int64_t most_running, std::vector<SharedSequence>& sequences) {
  std::vector<Chunk> chunks;
  const auto stepping = std::ssize(sequences);
  int64_t budget = size_.pass_tokens - stepping;
  int64_t context = 0;
  const ops::DeltaShape& states = passes_.state_shape();
  const auto may_join = [&](const Sequence& sequence) { return chunks.empty() || !sequence.is_suspect; };
  const auto has_room = [&] { return budget > 0 && context < kMostContextTokens; };
  const auto add_chunk = [&](const SharedSequence& sequence) {
    const Sequence::Cached& cached = *sequence->cached;
    const int64_t count =
        std::min((cached.branch > cached.length ? cached.branch : cached.prefill_end) - cached.length, budget);
    chunks.push_back({Tokens(sequence->tokens).subspan(cached.length, count), cached.state.place,
                      static_cast<int32_t>(cached.length)});
    sequences.push_back(sequence);
    // The delta rule pads each chunk, and takes memory for that too.
    budget -= states.value_heads > 0 ? round_up(count + states.conv_taps - 1, kernels::kDeltaChunk) : count;
    if (sequence->is_suspect) budget = 0;
    context += cached.length;
    queue_.counts.prefilled_tokens += count;
  };
  for (const SharedSequence& sequence : table_.running()) {
    if (sequence->is_prefilling() && has_room() && may_join(*sequence)) add_chunk(sequence);
  }

  std::deque<SharedSequence>& waiting = queue_.waiting;
  const auto may_start = [&] { return has_room() && std::ssize(table_.running()) < most_running; };
  for (size_t next = 0; may_start() && next < std::min(waiting.size(), kMostPassedOver);) {
    const SharedSequence sequence = waiting[next];
    const PrefixCache::Match match = table_.match(*sequence);
    const auto is_about_to_cache_more = [&](const SharedSequence& other) {
      return common_prefix(Tokens(sequence->tokens).first(sequence->tokens.size() - 1), other->tokens) >=
             match.usable + kLeastSharedTokens;
    };
    if (std::ranges::any_of(std::span(sequences).subspan(stepping), is_about_to_cache_more)) {
      ++next;
      continue;
    }
    if (!may_join(*sequence) || !table_.admit(sequence, match, width_)) break;
    waiting.erase(waiting.begin() + static_cast<int64_t>(next));
    queue_.counts.reused_tokens += sequence->cached->length;
    add_chunk(sequence);
  }
  last_pass_was_full_ = !has_room();
  return chunks;
}

/// It will be run again from its prompt and its reply so far. Its draws depend on their positions, so its text stays.
void Scheduler::preempt(SharedSequence sequence) {
  table_.remove(*sequence);
  queue_.waiting.push_front(std::move(sequence));
  ++queue_.counts.preemptions;
}

/// In a kernel's tile a prompt that is not finite spoils its neighbours, and through the caches those that share their
/// prefixes. So each is run again by itself, and one that fails then too gets an empty reply.
void Scheduler::retry_or_give_up(const SharedSequence& sequence) {
  table_.forget_prefixes();
  if (in_flight_) std::ranges::replace(in_flight_->sequences, sequence, nullptr);
  sequence->unread = 0;
  if (sequence->cached) preempt(sequence);
  if (!std::exchange(sequence->is_suspect, true)) return;
  sequence->reply = {};
  finish(sequence);
}

void Scheduler::finish(const SharedSequence& sequence) {
  if (sequence->cached) {
    table_.remove(*sequence);
  } else {
    std::erase(queue_.waiting, sequence);
  }
  queue_.ended.push_back(sequence);
}

void Scheduler::read(const Pass& pass) {
  pass.done.synchronize();
  const int64_t width = pass.tokens.size(1);
  int64_t emitted_in_all = 0;
  for (int64_t row = 0; row < std::ssize(pass.sequences); ++row) {
    const Tokens all(pass.tokens.const_data_ptr<int32_t>() + row * width, width);
    const Tokens emitted(all.begin(), std::find(all.begin() + 1, all.end(), -1));
    emitted_in_all += std::ssize(emitted);
    const SharedSequence& sequence = pass.sequences[row];
    if (!sequence || sequence->has_ended) continue;
    if (emitted[0] == kNoToken) {
      retry_or_give_up(sequence);
      continue;
    }
    --sequence->unread;
    if (sequence->cached) sequence->cached->length -= width - std::ssize(emitted);
    for (auto token = emitted.begin(); token != emitted.end() && !sequence->has_ended; ++token) {
      sequence->tokens.push_back(*token);
      sequence->has_ended = sequence->reply.ends_with(*token, settings_);
      ++queue_.counts.tokens_written;
    }
    if (sequence->has_ended) finish(sequence);
  }
  queue_.counts.speculative_steps += pass.speculates ? 1 : 0;
  if (pass.step_size == 0) return;
  queue_.gauge.record(pass.step_size, pass.speculates,
                      static_cast<double>(emitted_in_all) / static_cast<double>(pass.sequences.size()),
                      pass.begun.seconds_until(pass.done));
}

}  // namespace blockdraft
