// JSON files, and typed access to them with errors that name the file and the key.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace blockdraft {

using Json = nlohmann::json;

/// Parses an object. `origin` names the text in errors.
Json parse_json(std::string_view text, const std::string& origin);
Json read_json(const Path& path);
void write_json(const Path& path, const Json& value);

/// A JSON object written by someone else. A null value counts as absent.
class Config {
 public:
  Config(Json values, std::string origin);
  static Config read(const Path& path) { return {read_json(path), path.string()}; }

  bool has(const std::string& key) const { return values_.contains(key) && !values_[key].is_null(); }

  template <class T>
  T get(const std::string& key) const {
    require(has(key), origin_, " lacks \"", key, "\".");
    try {
      return values_[key].get<T>();
    } catch (const Json::exception&) {
      refuse(origin_, ": \"", key, "\" cannot be ", values_[key].dump().substr(0, 80), ".");
    }
  }

  template <class T>
  T get(const std::string& key, T fallback) const {
    return has(key) ? get<T>(key) : std::move(fallback);
  }

  /// A whole number from 1 to 2^24, so that products of two cannot overflow.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;

  /// The object under `key`, empty if there is none.
  Config section(const std::string& key) const;

  const Json& values() const { return values_; }
  const std::string& origin() const { return origin_; }

 private:
  Json values_;
  std::string origin_;
};

}  // namespace blockdraft
