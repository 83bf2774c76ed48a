// What a model's "quantization_config" says about its tensors that their names and shapes do not show.
#pragma once

#include <vector>

#include "base/json.h"
#include "ops/gemm/weight_format.h"
#include "target/formats/quantised_matrix.h"

namespace blockdraft {

struct Quantisation {
  enum Method { kFp8, kCompressedTensors, kModelOpt, kAwq, kGptq, kMxfp4 };

  Method method = kFp8;  // as tensors in FP8 are taken to be where no config says so
  bool is_stated = false;
  /// The blocks that may share a scale, besides a whole row and a whole matrix, which always may.
  std::vector<ScaleBlock> blocks;
  bool has_zeros = false;       // every quantised matrix has zero points
  bool zeros_less_one = false;  // as the first version of GPTQ's layout stores them
  double four_bit_bytes = 0;    // for each weight with its share of the scales, if the experts can stay in four bits

  /// That of the model in `folder`. Refuses, by name, a method or an option that is not implemented.
  static Quantisation read(const Path& folder);
};

/// How the layers' matrices are held on a GPU with FP8, whatever the precision: kDense unless they stay as they are
/// stored. It refuses no method, because some commands read no weights.
ops::WeightFormat::Encoding stored_encoding(const Config& model);
/// `Quantisation::four_bit_bytes`, or 0 for a method that is refused.
double four_bit_bytes(const Config& model);

}  // namespace blockdraft
