#include "drafter/weights.h"

#include <ATen/Context.h>
#include <ATen/ops/zeros.h>

#include "base/arithmetic.h"
#include "base/random.h"
#include "drafter/variants/variant.h"

namespace blockdraft {
namespace {

constexpr int64_t kAlignment = 128;  // elements
constexpr double kInitialDeviation = 0.02;

/// Where a parameter lies in the buckets. A fused one, such as qkv, is stored as several `parts` stacked by rows.
struct Place {
  struct Part {
    std::string name;
    int64_t rows;
  };
  int bucket = 0;
  int64_t offset = 0;
  std::vector<Part> parts;
  std::vector<int64_t> shape;
  std::optional<Parameter> addition;  // if it is the variant's

  Tensor in(const Buckets& buckets) const {
    return buckets[bucket].narrow(0, offset, c10::multiply_integers(shape)).view(shape);
  }
};

/// Lists every parameter in the order of the buckets, and holds for each what `make` returns for its Place.
template <class T, class Make>
DrafterOf<T> lay_out(const DrafterConfig& config, Make make) {
  Place place;
  std::string prefix;
  std::vector<int64_t> ends(config.layers.size() + 1);
  const auto append = [&](Place next) {
    next.offset = ends[next.bucket];
    ends[next.bucket] += round_up(c10::multiply_integers(next.shape), kAlignment);
    return make(next);
  };
  const auto next = [&](std::vector<Place::Part> parts, std::optional<int64_t> columns = {}) {
    place.shape = {0};
    for (Place::Part& part : parts) {
      part.name = prefix + part.name + ".weight";
      place.shape[0] += part.rows;
    }
    if (columns) place.shape.push_back(*columns);
    place.parts = std::move(parts);
    return append(place);
  };
  const auto add = [&](int64_t layer, const std::string& owner, const std::vector<Parameter>& parameters) {
    std::vector<T> added;
    added.reserve(parameters.size());
    for (const Parameter& parameter : parameters) {
      added.push_back(append({.bucket = bucket_of_layer(layer),
                              .parts = {{owner + parameter.name, parameter.shape[0]}},
                              .shape = parameter.shape,
                              .addition = parameter}));
    }
    return added;
  };

  const int64_t hidden = config.hidden;
  DrafterOf<T> drafter{.fc = next({{"fc", hidden}}, config.feature_width()),
                       .context_norm = next({{"hidden_norm", hidden}})};
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    place = {.bucket = bucket_of_layer(layer)};
    prefix = concat("layers.", layer, ".");
    drafter.layers.push_back({
        .input_norm = next({{"input_layernorm", hidden}}),
        .qkv = next({{"self_attn.q_proj", config.query_width()},
                     {"self_attn.k_proj", config.kv_width()},
                     {"self_attn.v_proj", config.kv_width()}},
                    hidden),
        .query_norm = next({{"self_attn.q_norm", config.head_size}}),
        .key_norm = next({{"self_attn.k_norm", config.head_size}}),
        .output = next({{"self_attn.o_proj", hidden}}, config.query_width()),
        .mlp_norm = next({{"post_attention_layernorm", hidden}}),
        .gate_up = next({{"mlp.gate_proj", config.mlp_width}, {"mlp.up_proj", config.mlp_width}}, hidden),
        .down = next({{"mlp.down_proj", hidden}}, config.mlp_width),
    });
  }
  prefix = "";
  drafter.final_norm = next({{"norm", hidden}});

  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    const std::string owner = concat("layers.", layer, ".");
    drafter.layers[layer].around_attention =
        add(layer, owner, config.variant->sublayer_parameters(config, "attention"));
    drafter.layers[layer].around_mlp = add(layer, owner, config.variant->sublayer_parameters(config, "mlp"));
  }
  drafter.head = add(std::ssize(config.layers) - 1, "", config.variant->head_parameters(config));
  return drafter;
}

std::vector<Place> places(const DrafterConfig& config) {
  std::vector<Place> all;
  lay_out<Place>(config, [&](const Place& place) { return all.emplace_back(place); });
  return all;
}

}  // namespace

std::vector<int64_t> bucket_sizes(const DrafterConfig& config) {
  std::vector<int64_t> sizes(config.layers.size() + 1);
  for (const Place& place : places(config)) sizes[place.bucket] = place.offset + c10::multiply_integers(place.shape);
  return sizes;
}

Buckets allocate_buckets(const DrafterConfig& config, at::TensorOptions options, int64_t shards) {
  Buckets buckets;
  for (const int64_t size : bucket_sizes(config)) {
    buckets.push_back(at::zeros({round_up(size, shards * kAlignment)}, options));
  }
  return buckets;
}

DrafterWeights view_weights(const DrafterConfig& config, const Buckets& buckets) {
  return lay_out<Tensor>(config, [&](const Place& place) { return place.in(buckets); });
}

DrafterGradients view_gradients(const DrafterConfig& config, const Buckets& buckets, bool empty) {
  return lay_out<ops::Gradient>(config, [&](const Place& place) { return ops::Gradient{place.in(buckets), empty}; });
}

NamedTensors view_by_name(const DrafterConfig& config, const Buckets& buckets) {
  NamedTensors named;
  for (const Place& place : places(config)) {
    int64_t row = 0;
    for (const Place::Part& part : place.parts) {
      named[part.name] = place.in(buckets).narrow(0, row, part.rows);
      row += part.rows;
    }
  }
  return named;
}

void initialize_weights(const DrafterConfig& config, const Buckets& buckets, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(buckets.front().device()).clone();
  generator.set_current_seed(Random(seed, Purpose::kWeights).bits());
  for (const auto& [name, weight] : view_by_name(config.backbone(), buckets)) {
    weight.dim() == 1 ? weight.fill_(1) : weight.normal_(0, kInitialDeviation, generator);
  }
  for (const Place& place : places(config)) {
    if (!place.addition) continue;
    const Tensor weight = place.in(buckets).normal_(0, kInitialDeviation, generator);
    if (place.addition->initialize != nullptr) place.addition->initialize(weight);
  }
}

}  // namespace blockdraft
