#include "train/config/settings.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "train/config/settings_table.h"

namespace blockdraft {
namespace {

// Each of the following has one overload for each type of setting.

template <class T>
void read(const Json& given, T& value) {
  if constexpr (std::is_same_v<T, int64_t>) {
    if (!given.is_number_integer()) throw std::invalid_argument("not whole");
  }
  value = given.get<T>();
}

template <class T>
void read(const Json& given, std::vector<T>& values) {
  Json entries = given.is_array() ? given : Json::array({given});
  if (given.is_string()) {
    entries.clear();
    std::string text = given;
    std::ranges::replace(text, ',', ' ');
    std::istringstream words(text == "none" ? "" : text);
    for (std::string word; words >> word;)
      entries.push_back(std::is_same_v<T, int64_t> ? Json::parse(word) : Json(word));
  }
  for (const Json& entry : entries) read(entry, values.emplace_back());
}

template <class T>
void read(const Json& given, std::optional<T>& value) {
  read(given, value.emplace());
}

template <class T>
Json written(const T& value) {
  return value;
}

template <class T>
Json written(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

template <class T>
std::string type_name(const T& /*value*/) {
  if constexpr (std::is_same_v<T, bool>) return "bool";
  if constexpr (std::is_same_v<T, int64_t>) return "int";
  return std::is_same_v<T, double> ? "float" : "str";
}

template <class T>
std::string type_name(const std::optional<T>& /*value*/) {
  return type_name(T{});
}

void check(const SettingInfo& info, const Json& value) {
  if (value.is_array()) {
    for (const Json& entry : value) check(info, entry);
  } else if (value.is_number()) {
    const auto number = value.get<double>();
    require(number >= info.least && number <= info.most, flag_of(info.name), " must be from ", std::setprecision(10),
            info.least, " to ", info.most, ", not ", number, ".");
  } else if (value.is_string() && !info.choices.empty()) {
    const auto text = value.get<std::string>();
    require(std::ranges::count(info.choices, text) + std::ranges::count(info.unlisted, text) > 0, flag_of(info.name),
            " must be one of ", join(info.choices), ", not ", value.dump(), ".");
  }
}

}  // namespace

std::string flag_of(std::string setting) {
  std::ranges::replace(setting, '_', '-');
  return "--" + setting;
}

TrainSettings TrainSettings::from_json(const Json& values) {
  TrainSettings settings;
  Json unknown = values;
  for_each_setting(settings, [&](const SettingInfo& info, auto& value) {
    if (unknown.erase(info.name) == 0 || values[info.name].is_null()) return;
    try {
      read(values[info.name], value);
    } catch (const std::exception&) {
      refuse(flag_of(info.name), " cannot be ", values[info.name], ".");
    }
  });
  if (!unknown.empty()) refuse("There is no setting \"", unknown.begin().key(), "\".");
  return settings;
}

Json TrainSettings::to_json() const {
  Json values;
  for_each_setting(*this, [&](const SettingInfo& info, const auto& value) { values[info.name] = written(value); });
  return values;
}

Json TrainSettings::identity() const {
  Json values;
  for_each_setting(*this, [&](const SettingInfo& info, const auto& value) {
    if (info.fixed) values[info.name] = written(value);
  });
  return values;
}

void TrainSettings::validate() const {
  for_each_setting(*this, [](const SettingInfo& info, const auto& value) { check(info, written(value)); });
}

Json TrainSettings::schema() {
  Json entries;
  const TrainSettings defaults;
  for_each_setting(defaults, [&](const SettingInfo& info, const auto& value) {
    if (info.group.empty()) return;
    entries.push_back({{"name", info.name},
                       {"type", type_name(value)},
                       {"default", written(value)},
                       {"group", info.group},
                       {"help", info.help}});
  });
  return entries;
}

}  // namespace blockdraft
