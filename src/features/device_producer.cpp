#include "features/device_producer.h"

#include <ATen/ops/empty.h>

#include "base/transfer.h"

namespace blockdraft {

DeviceProducer::DeviceProducer(const BatchShape& capacity, int64_t width, at::TensorOptions options, Compute compute,
                               ComputePart compute_part)
    : table_storage_(at::empty({capacity.buffer_size()}, options.dtype(at::kInt))),
      features_(at::empty({capacity.tokens, width}, options)),
      compute_part_(std::move(compute_part)),
      passes_([this, compute = std::move(compute)](const Graph::Switch& on_switch) {
        compute(tables_, filled_features(), on_switch);
      }) {}

Tensor DeviceProducer::produce(const BatchTables& tables, std::optional<int64_t> /*group*/) {
  upload(tables);
  passes_[tables.shape.tokens].run();
  return filled_features();
}

Tensor DeviceProducer::produce_part(const RowPart& part) {
  Tensor features = features_.narrow(0, 0, std::ssize(part.tokens));
  compute_part_(part, features);
  return features;
}

void DeviceProducer::capture(const BatchShape& shape, GraphPool pool) {
  upload(blank_tables(shape));
  passes_.capture(shape.tokens, pool);
}

void DeviceProducer::upload(const BatchTables& host_tables) {
  tables_ = {table_storage_, host_tables.shape};
  copy_on(current_stream(features_.device()), tables_.buffer, host_tables.buffer);
}

}  // namespace blockdraft
