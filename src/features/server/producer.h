// Lays the states of a micro-batch's rows out as features, and copies them to a target worker's device.
#pragma once

#include "features/server/final_norm.h"
#include "features/server/read_ahead.h"
#include "features/source.h"

namespace blockdraft {

/// For up to `tokens` at a time. With a `norm` the features end in the final hidden state. `rows` must outlive it.
std::unique_ptr<FeatureProducer> server_producer(ReadAhead& rows, const std::optional<FinalNorm>& norm, int64_t tokens,
                                                 at::Device device, at::ScalarType dtype);

}  // namespace blockdraft
