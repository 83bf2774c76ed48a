// The rows that the target workers of one process will ask for, in their order, for a source that reads ahead.
#pragma once

#include "features/server/read_ahead.h"
#include "train/pipeline/pipeline.h"

namespace blockdraft {

/// What `inputs` refers to must outlive it. With `cached`, a group of packed rows is listed only the first time.
UpcomingRows upcoming_rows(const PipelineInputs& inputs, bool cached);

}  // namespace blockdraft
