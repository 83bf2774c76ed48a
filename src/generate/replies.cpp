#include "generate/replies.h"

#include <algorithm>
#include <map>
#include <numeric>

#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>

#include "generate/cached_target.h"
#include "generate/lazy_graph.h"

namespace blockdraft {
namespace {

struct Limits {
  int64_t sequences;       // beyond this a step's cost grows with its size
  int64_t prefill_tokens;  // in one pass, unless a single prompt is longer
  int64_t cache_bytes;
};
constexpr Limits kGpuLimits{.sequences = 1024, .prefill_tokens = 8192, .cache_bytes = INT64_MAX};
constexpr Limits kCpuLimits{.sequences = 256, .prefill_tokens = 2048, .cache_bytes = int64_t{2} << 30};

/// A prefill interrupts every sequence, so it waits until one place in this many is free.
constexpr int64_t kAdmitEvery = 16;

struct Request {
  const Target& target;
  const std::vector<Prompt>& prompts;
  const ReplySettings& settings;
  const OnReply& on_reply;
  const Limits& limits;

  int64_t prompt_length(int64_t index) const { return std::ssize(prompts[index].tokens); }
  int64_t capacity_for(int64_t index) const { return prompt_length(index) + settings.max_new_tokens; }
};

/// The sequences that share one cache.
class Batch {
 public:
  Batch(const Request& request, const CacheSize& size)
      : request_(request),
        backend_(*request.target.backend()),
        target_(request.target, size),
        free_indices_(size.sequences),
        staged_(host_buffer({kFields, size.sequences}, at::kInt, backend_.device())),
        fields_(at::empty_like(staged_, backend_.device())),
        staged_keys_(host_buffer({size.sequences}, at::kLong, backend_.device())),
        keys_(at::empty_like(staged_keys_, backend_.device())),
        roots_(ops::chain(size.sequences, 1, backend_.device())),
        pool_(new_graph_pool(backend_.device())) {
    std::iota(free_indices_.rbegin(), free_indices_.rend(), 0);
  }

  bool idle() const { return running_.empty(); }
  bool wants_more() const { return std::ssize(free_indices_) * kAdmitEvery >= capacity(); }

  /// Starts as many of the first of `waiting` as one pass takes, and returns the rest.
  std::span<const int64_t> admit(std::span<const int64_t> waiting) {
    std::vector<Sequence> sequences;
    std::vector<Admission> admissions;
    std::vector<int64_t> keys;
    for (int64_t tokens = 0; const int64_t index : waiting.first(std::min(waiting.size(), free_indices_.size()))) {
      tokens += request_.prompt_length(index);
      if (tokens > request_.limits.prefill_tokens && !admissions.empty()) break;
      keys.push_back(request_.settings.sampling.key_for(request_.prompts[index].key));
      admissions.push_back({request_.prompts[index].tokens, free_indices_.back()});
      sequences.push_back({.index = index, .key = keys.back(), .cache_index = free_indices_.back()});
      free_indices_.pop_back();
    }
    const Prefilled prefilled = target_.prefill(admissions);
    const Tensor device_keys = at::tensor(keys, at::kLong).to(backend_.device());
    extend(std::move(sequences),
           ops::sample(backend_, prefilled.logits, request_.settings.sampling, device_keys, prefilled.positions));
    return waiting.subspan(admissions.size());
  }

  /// Gives every running sequence its next token. On a GPU, free places pad the step to a size that has a graph.
  void step() {
    const auto count = std::ssize(running_);
    const int64_t size = backend_.device().is_cuda() ? std::min(padded_size(count), capacity()) : count;
    auto staged = staged_.accessor<int32_t, 2>();
    for (int64_t row = 0; row < size; ++row) {
      const bool runs = row < count;
      staged[kCacheIndex][row] = runs ? running_[row].cache_index : free_indices_[row - count];
      staged[kLength][row] = runs ? cached_length(running_[row]) : 0;
      staged[kToken][row] = runs ? running_[row].reply.tokens.back() : 0;
      staged_keys_.data_ptr<int64_t>()[row] = runs ? running_[row].key : 0;
    }
    fields_.copy_(staged_, /*non_blocking=*/true);
    keys_.copy_(staged_keys_, /*non_blocking=*/true);
    steps_.try_emplace(size, backend_, pool_, [this, size] { choose_next_tokens(size); }).first->second.run();
    extend(std::exchange(running_, {}), fields_[kToken]);
  }

 private:
  struct Sequence {
    int64_t index = 0;
    int64_t key = 0;
    int32_t cache_index = 0;
    Reply reply;  // whose last token the cache has yet to see
  };
  enum Field : uint8_t { kCacheIndex, kLength, kToken, kFields };

  int64_t capacity() const { return fields_.size(1); }

  int32_t cached_length(const Sequence& sequence) const {
    return static_cast<int32_t>(request_.prompt_length(sequence.index) + std::ssize(sequence.reply.tokens) - 1);
  }

  void choose_next_tokens(int64_t size) {
    const auto first = [&](const Tensor& rows) { return rows.narrow(0, 0, size); };
    const Tensor tokens = first(fields_[kToken]);
    const ops::Step step{.places = {.sequences = first(fields_[kCacheIndex]), .lengths = first(fields_[kLength])},
                         .tree = {tokens.unsqueeze(1), first(roots_.depths), first(roots_.paths)}};
    const Tensor logits = target_.step(step).logits;
    tokens.copy_(ops::sample(backend_, logits, request_.settings.sampling, first(keys_), step.places.lengths));
  }

  /// Each sequence takes its token, and then either ends or joins those that are running.
  void extend(std::vector<Sequence> sequences, const Tensor& tokens) {
    const Tensor on_host = tokens.cpu();
    for (const auto* token = on_host.const_data_ptr<int32_t>(); Sequence& sequence : sequences) {
      if (sequence.reply.ends_with(*token++, request_.settings)) {
        free_indices_.push_back(sequence.cache_index);
        request_.on_reply(sequence.index, std::move(sequence.reply));
      } else {
        running_.push_back(std::move(sequence));
      }
    }
  }

  const Request& request_;
  const ops::Backend& backend_;
  CachedTarget target_;
  std::vector<Sequence> running_;
  std::vector<int32_t> free_indices_;
  Tensor staged_;  // [kFields, sequences] on the host
  Tensor fields_;  // the same on the device
  Tensor staged_keys_;
  Tensor keys_;
  ops::Tree roots_;
  GraphPool pool_;
  std::map<int64_t, LazyGraph> steps_;  // by size
};

/// Answers the first of `waiting`, which come longest first, and returns the rest. Every sequence reserves as much
/// as the longest prompt needs, so where memory is short, prompts that need under half of that are left for a cache of
/// their own.
std::span<const int64_t> answer_longest(const Request& request, std::span<const int64_t> waiting,
                                        const Batching& batching) {
  CacheSize size{.capacity = request.capacity_for(waiting.front())};
  const int64_t bytes = CachedTarget::bytes_per_sequence(request.target, size);
  const int64_t room =
      room_for_caches(request.target, std::max(request.prompt_length(waiting[0]), request.limits.prefill_tokens));
  require_room(bytes, room, size.capacity);
  const int64_t wanted = batching.max_sequences > 0 ? batching.max_sequences : request.limits.sequences;
  const int64_t fitting = std::max<int64_t>(std::min(room, request.limits.cache_bytes) / bytes, 1);
  const bool all_share = fitting >= std::min(wanted, std::ssize(waiting));
  const auto rest = std::ranges::partition_point(
      waiting, [&](int64_t index) { return all_share || 2 * request.capacity_for(index) > size.capacity; });
  std::span<const int64_t> own(waiting.begin(), rest);
  size.sequences = std::min({wanted, fitting, std::ssize(own)});

  for (Batch batch(request, size); !own.empty() || !batch.idle(); batching.on_step()) {
    if (!own.empty() && batch.wants_more()) {
      own = batch.admit(own);
    } else {
      batch.step();
    }
  }
  return {rest, waiting.end()};
}

}  // namespace

void generate_replies(const Target& target, const std::vector<Prompt>& prompts, const ReplySettings& settings,
                      const OnReply& on_reply, const Batching& batching) {
  check_request(target.config(), prompts, settings);
  const at::Device device = target.backend()->device();
  const Request request{target, prompts, settings, on_reply, device.is_cuda() ? kGpuLimits : kCpuLimits};
  std::vector<int64_t> order(prompts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t index) { return request.prompt_length(index); });

  const OnStream own(new_stream(device));
  for (std::span<const int64_t> waiting = order; !waiting.empty();)
    waiting = answer_longest(request, waiting, batching);
  release_cached_memory(device);
}

}  // namespace blockdraft
