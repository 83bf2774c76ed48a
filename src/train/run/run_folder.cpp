#include "train/run/run_folder.h"

#include <cerrno>
#include <fcntl.h>

#include "train/config/settings.h"

namespace blockdraft {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFormat = "blockdraft run";
constexpr const char* kLockName = ".lock";

/// What a run that was killed before it wrote run.json may have left.
bool is_litter(const Path& path) {
  const std::string name = path.filename();
  if (name == "init") return fs::exists(path / "copied-from.json") || (fs::is_directory(path) && fs::is_empty(path));
  return name == kLockName || (name.starts_with("run.json") && name.ends_with(kPartialSuffix));
}

}  // namespace

bool is_run_record(const Path& path) {
  try {
    return read_json(path).value("format", Json()) == kFormat;
  } catch (const UserError&) {
    return false;
  }
}

Lock lock_failure(int error) { return error == EWOULDBLOCK ? Lock::kBusy : Lock::kUnsupported; }

Lock take_lock(const File& file) { return file.try_lock() ? Lock::kTaken : lock_failure(errno); }

RunFolder::RunFolder(Path path) : path_(std::move(path)), checkpoints_(path_ / "checkpoints") { read_record(); }

void RunFolder::read_record() {
  record_ = Json::object();
  require(!path_.empty(), "--out must name a folder.");
  if (!fs::exists(path_)) return;
  require(fs::is_directory(path_), "--out ", path_.string(), " is a file. Name a new or empty folder.");
  if (!is_run_record(record_path())) {
    for (const auto& entry : fs::directory_iterator(path_)) {
      require(is_litter(entry), "--out ", path_.string(), " holds ", entry.path().filename().string(),
              " and no readable run.json, so it is not a run of blockdraft. Name a new or empty folder.");
    }
    return;
  }
  const Config record = Config::read(record_path());
  require(record.get<int>("format_version") <= kFormatVersion, path_.string(),
          " was written by a later version of blockdraft. Upgrade to resume it.");
  if (checkpoints_.complete_steps().empty()) {
    require(!fs::exists(drafter()), path_.string(),
            " holds a drafter and no checkpoint, so its run is over. To train again, name another --out.");
    return;
  }
  for (const char* kept : {"precision", "weighting"}) record.section("identity").get<std::string>(kept);
  record.get<std::vector<std::vector<int32_t>>>("replies");
  record_ = record.values();
  Json& identity = record_["identity"];
  identity.emplace("target_precision", identity["precision"]);  // runs from before that setting had one precision
  // A run from before a setting existed behaved as its default does.
  const Json defaults = TrainSettings().identity();
  for (const auto& [name, value] : defaults.items()) {
    if (!value.is_null()) identity.emplace(name, value);
  }
}

void RunFolder::claim() {
  std::error_code error;
  fs::create_directories(path_, error);
  require(!error, "Cannot create --out ", path_.string(), ": ", error.message(), ".");
  lock_ = std::make_unique<File>(path_ / kLockName, O_RDWR | O_CREAT);
  const Lock lock = take_lock(*lock_);
  require(lock != Lock::kBusy, "Another run is using ", path_.string(), ". Wait for it, or name another --out.");
  if (lock == Lock::kUnsupported) {
    lock_warning_ =
        concat("The file system of ", path_.string(), " has no locks, so nothing keeps a second run out of it.");
  }
  read_record();
}

void RunFolder::require_same(const Json& identity, const std::vector<std::string>& extensible, bool extending) const {
  const Json recorded = record_.value("identity", Json::object());
  std::vector<std::string> changes;
  bool can_extend = true;
  for (const auto& [name, value] : identity.items()) {
    if (value.is_null() || !recorded.contains(name) || recorded[name] == value) continue;
    const bool is_extensible = std::ranges::count(extensible, name) > 0;
    if (is_extensible && extending) continue;
    can_extend = can_extend && is_extensible;
    changes.push_back(value.is_object()
                          ? concat(flag_of(name), " has other content")
                          : concat(flag_of(name), " was ", recorded[name].dump(), " and is now ", value.dump()));
  }
  require(changes.empty(), path_.string(), " holds a run that differs from this one: ", join(changes, "; "),
          ". To resume it, use the settings in its config.yaml. ",
          can_extend ? "To go on from it with this change, add --extend. " : "", "To start anew, name another --out.");
}

FeatureScales RunFolder::recorded_scales(const Json& record, const DrafterConfig& config) const {
  const Config entries(record, record_path().string());
  auto exponents = entries.get<std::vector<int>>("feature_exponents", {});
  const bool scaled = entries.section("identity").get("scale_features", false);
  require(std::ssize(exponents) == (scaled ? config.feature_width() : 0), record_path().string(),
          " is damaged: it has ", exponents.size(), " \"feature_exponents\".");
  return FeatureScales(std::move(exponents));
}

void RunFolder::remember(const Json& entries) {
  record_.update({{"format", kFormat}, {"format_version", kFormatVersion}});
  record_.update(entries);
  write_atomically(record_path(), record_.dump());
}

}  // namespace blockdraft
