#include "features/server/producer.h"

#include <atomic>
#include <cstring>
#include <future>

#include "base/arithmetic.h"
#include "base/transfer.h"

namespace blockdraft {
namespace {

constexpr int64_t kThreads = 4;  // one moves less than 2 GB/s, as mapping and freeing pages costs as much as copying
constexpr int64_t kTokensInAPiece = 256;

/// Calls `work` with each index below `count`, on a few threads.
void share_out(int64_t count, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  const auto run = [&] {
    for (int64_t index = next++; index < count; index = next++) work(index);
  };
  std::vector<std::future<void>> helpers;
  for (int64_t helper = 1; helper < std::min(kThreads, count); ++helper)
    helpers.push_back(std::async(std::launch::async, run));
  run();
  for (std::future<void>& helper : helpers) helper.get();
}

class ServerProducer final : public FeatureProducer {
 public:
  ServerProducer(ReadAhead& rows, const std::optional<FinalNorm>& norm, int64_t tokens, at::Device device,
                 at::ScalarType dtype)
      : rows_(rows), states_(rows.layout().of_taps), device_(device) {
    if (norm) {
      norm_ = norm->to(device);
      states_.push_back(std::ssize(rows.layout().layer_ids) - 1);
    }
    on_host_ = host_buffer({tokens, std::ssize(states_), rows.layout().hidden}, dtype, device);
    on_device_ = device.is_cpu() ? on_host_ : at::empty(on_host_.sizes(), at::dtype(dtype).device(device));
    uploaded_ = record_event(current_stream(device));
  }

  Tensor produce(const BatchTables& tables, std::optional<int64_t> /*group*/) override {
    uploaded_.synchronize();
    const Tokens tokens(tables.tokens.const_data_ptr<int32_t>(), tables.shape.tokens);
    const std::vector<ops::RowSpan> spans = ops::rows_on_host(tables.packing);
    const bool has_few_rows = std::ssize(spans) < kThreads;
    std::vector<Tensor> large(spans.size());
    share_out(std::ssize(spans), [&](int64_t index) {
      const ops::RowSpan& row = spans[index];
      const Tensor states = rows_.take(tokens.subspan(row.begin, row.end - row.begin));
      place(states, 0, row.of(on_host_), /*shared_out=*/has_few_rows);
      if (has_few_rows) large[index] = states;
    });
    // Only one thread can free a file's pages, so it does that while the next micro-batch is copied.
    freeing_ = std::async(std::launch::async, [large = std::move(large)]() mutable { large.clear(); });
    return upload(tables.shape.tokens);
  }

  Tensor produce_part(const RowPart& part) override {
    uploaded_.synchronize();
    if (part.fork == part.start) branch_ = trunk_;
    std::vector<int32_t>& row = part.fork ? branch_ : trunk_;
    row.resize(part.start);
    row.insert(row.end(), part.tokens.begin(), part.tokens.end());
    place(rows_.take_start(row), part.start, on_host_.narrow(0, 0, std::ssize(part.tokens)), /*shared_out=*/true);
    return upload(std::ssize(part.tokens));
  }

  /// Nothing runs on the device that a graph would shorten.
  void capture(const BatchShape& /*shape*/, GraphPool /*pool*/) override {}

 private:
  /// Copies a row's states from token `first` on, or zeros for padding.
  void place(const Tensor& row, int64_t first, const Tensor& out, bool shared_out) const {
    if (!row.defined()) {
      std::memset(out.data_ptr(), 0, out.nbytes());
      return;
    }
    const int64_t size = shared_out ? kTokensInAPiece : out.size(0);
    share_out(ceil_div(out.size(0), size), [&](int64_t piece) {
      const Tensor part = out.slice(0, piece * size, (piece + 1) * size);
      copy_states(row.narrow(0, first + piece * size, part.size(0)).to(out.scalar_type()), part);
    });
  }

  /// Both are contiguous. `copy_` would start a team of threads for each of ours.
  void copy_states(const Tensor& from, const Tensor& to) const {
    const auto size = static_cast<size_t>(to.size(2) * to.element_size());
    const auto* source = static_cast<const std::byte*>(from.const_data_ptr());
    auto* destination = static_cast<std::byte*>(to.data_ptr());
    for (int64_t token = 0; token < to.size(0); ++token, source += from.size(1) * size) {
      for (const int64_t state : states_) destination = std::copy_n(source + state * size, size, destination);
    }
  }

  Tensor upload(int64_t tokens) {
    const Tensor features = on_device_.narrow(0, 0, tokens);
    if (!device_.is_cpu()) {
      copy_on(current_stream(device_), features, on_host_.narrow(0, 0, tokens));
      uploaded_ = record_event(current_stream(device_));
    }
    if (norm_) features.select(1, -1).copy_(norm_->apply(features.select(1, -1)));
    return features.flatten(1);
  }

  ReadAhead& rows_;
  std::vector<int64_t> states_;  // which of a row's make the features
  std::optional<FinalNorm> norm_;
  at::Device device_;
  Tensor on_host_;  // [tokens, states, H]
  Tensor on_device_;
  Event uploaded_;  // after which `on_host_` may be written again
  std::future<void> freeing_;
  // The tokens so far, since a server is asked for whole rows.
  std::vector<int32_t> trunk_;
  std::vector<int32_t> branch_;
};

}  // namespace

std::unique_ptr<FeatureProducer> server_producer(ReadAhead& rows, const std::optional<FinalNorm>& norm, int64_t tokens,
                                                 at::Device device, at::ScalarType dtype) {
  return std::make_unique<ServerProducer>(rows, norm, tokens, device, dtype);
}

}  // namespace blockdraft
