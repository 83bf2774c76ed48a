// JSON files, and typed access to them with errors that name the file and the key.
#pragma once

#include <algorithm>
#include <cmath>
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

/// Whether each integer of a `T` can hold its part of `value`. The library's conversion would turn 1.5 into 1, and wrap
/// what is too large.
template <class T>
bool integers_fit(const Json& value) {
  if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    if (value.is_number_unsigned()) return std::in_range<T>(value.get<uint64_t>());
    if (value.is_number_integer()) return std::in_range<T>(value.get<int64_t>());
    const double number = value.is_number() ? value.get<double>() : NAN;
    return std::abs(number) < 0x1p53 && number == std::trunc(number) && std::in_range<T>(static_cast<int64_t>(number));
  } else if constexpr (requires { typename T::mapped_type; }) {
    return std::all_of(value.begin(), value.end(), integers_fit<typename T::mapped_type>);
  } else if constexpr (std::ranges::range<T> && !std::is_same_v<T, Json> && !std::is_same_v<T, std::string>) {
    return std::all_of(value.begin(), value.end(), integers_fit<typename T::value_type>);
  } else {
    return true;
  }
}

/// A JSON object written by someone else. A null value counts as absent.
class Config {
 public:
  Config(Json values, std::string origin);
  static Config read(const Path& path) { return {read_json(path), path.string()}; }

  bool has(const std::string& key) const { return values_.contains(key) && !values_[key].is_null(); }

  template <class T>
  T get(const std::string& key) const {
    require(has(key), origin_, " lacks \"", key, "\".");
    if (!integers_fit<T>(values_[key])) refuse_value(key);
    try {
      return values_[key].get<T>();
    } catch (const Json::exception&) {
      refuse_value(key);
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
  [[noreturn]] void refuse_value(const std::string& key) const;

  Json values_;
  std::string origin_;
};

}  // namespace blockdraft
