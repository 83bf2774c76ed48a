// Errors that the user can mend. Bugs are reported with TORCH_CHECK or standard exceptions instead.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace blockdraft {

/// The message names the cause and the remedy. The command line prints it and exits 2.
class UserError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Range>
std::string join(const Range& items, const char* separator = ", ") {
  std::ostringstream text;
  const char* before = "";
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw UserError(blockdraft::concat(parts...));  // nlohmann has a concat too
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace blockdraft
