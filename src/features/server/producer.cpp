#include "features/server/producer.h"

#include "base/transfer.h"

namespace blockdraft {
namespace {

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
    for (const ops::RowSpan& row : ops::rows_on_host(tables.packing)) {
      place(rows_.take(tokens.subspan(row.begin, row.end - row.begin)), 0, row.of(on_host_));
    }
    return upload(tables.shape.tokens);
  }

  Tensor produce_part(const RowPart& part) override {
    uploaded_.synchronize();
    if (part.fork == part.start) branch_ = trunk_;
    std::vector<int32_t>& row = part.fork ? branch_ : trunk_;
    row.resize(part.start);
    row.insert(row.end(), part.tokens.begin(), part.tokens.end());
    place(rows_.take_start(row), part.start, on_host_.narrow(0, 0, std::ssize(part.tokens)));
    return upload(std::ssize(part.tokens));
  }

  /// Nothing runs on the device that a graph would shorten.
  void capture(const BatchShape& /*shape*/, GraphPool /*pool*/) override {}

 private:
  /// Copies a row's states from token `first` on, or zeros for padding.
  void place(const Tensor& row, int64_t first, const Tensor& out) const {
    if (!row.defined()) {
      out.zero_();
      return;
    }
    for (int64_t index = 0; index < std::ssize(states_); ++index) {
      out.select(1, index).copy_(row.slice(0, first).select(1, states_[index]));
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
