#include "base/json.h"

namespace blockdraft {
namespace {

constexpr int kMaxNesting = 64;  // copying and printing a Json recurse
constexpr int64_t kMaxSize = int64_t{1} << 24;

}  // namespace

Json parse_json(std::string_view text, const std::string& origin) {
  const auto limit_nesting = [&](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    require(depth <= kMaxNesting, origin, " is nested deeper than ", kMaxNesting, " levels.");
    return true;
  };
  try {
    Json value = Json::parse(text, limit_nesting);
    require(value.is_object(), origin, " must hold a JSON object.");
    return value;
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();  // "[json.exception.kind.number] reason; last read: bytes"
    const size_t start = reason.find("] ") + 2;
    refuse(origin, " is not valid JSON: ", reason.substr(start, reason.find("; last read") - start), ".");
  }
}

Json read_json(const Path& path) { return parse_json(MappedFile(path).text(), path.string()); }

void write_json(const Path& path, const Json& value) { write_atomically(path, value.dump(2) + "\n"); }

Config::Config(Json values, std::string origin) : values_(std::move(values)), origin_(std::move(origin)) {
  require(values_.is_object(), origin_, " must be a JSON object.");
}

int64_t Config::size(const std::string& key, std::optional<int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  const auto value = get<double>(key);
  require(value >= 1 && value <= kMaxSize && value == static_cast<double>(static_cast<int64_t>(value)), origin_, ": \"",
          key, "\" must be a whole number from 1 to ", kMaxSize, ", not ", values_[key].dump(), ".");
  return static_cast<int64_t>(value);
}

void Config::refuse_value(const std::string& key) const {
  // In ASCII, so that the cut splits no character.
  refuse(origin_, ": \"", key, "\" cannot be ", values_[key].dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80), ".");
}

Config Config::section(const std::string& key) const {
  return {has(key) ? values_[key] : Json::object(), concat(origin_, " (", key, ")")};
}

}  // namespace blockdraft
