// A producer that computes on its worker's device, between buffers at fixed addresses, so that a pass can be a graph.
#pragma once

#include "features/source.h"

namespace blockdraft {

class DeviceProducer final : public FeatureProducer {
 public:
  /// Fills `features` from tables on the device, and never waits for the device.
  using Compute =
      std::function<void(const BatchTables& tables, const Tensor& features, const Graph::Switch& on_switch)>;
  using ComputePart = std::function<void(const RowPart& part, const Tensor& features)>;

  DeviceProducer(const BatchShape& capacity, int64_t width, at::TensorOptions options, Compute compute,
                 ComputePart compute_part);
  DeviceProducer(const DeviceProducer&) = delete;
  DeviceProducer& operator=(const DeviceProducer&) = delete;

  Tensor produce(const BatchTables& tables, std::optional<int64_t> group) override;
  Tensor produce_part(const RowPart& part) override;
  void capture(const BatchShape& shape, GraphPool pool) override;

 private:
  void upload(const BatchTables& host_tables);
  Tensor filled_features() const { return features_.narrow(0, 0, tables_.shape.tokens); }

  Tensor table_storage_;
  BatchTables tables_;
  Tensor features_;
  ComputePart compute_part_;
  // By the count of tokens alone: a target reads only the tables that come first, whose places depend on nothing else.
  Graphs<int64_t> passes_;
};

}  // namespace blockdraft
