// What the fuzz targets share. Any input may be refused with a UserError; every other way of failing is a finding.
#pragma once

#include <cstdint>
#include <fstream>
#include <string_view>

#include "base/error.h"
#include "support/folder.h"

namespace blockdraft::fuzz {

/// A target defines this. `folder` starts out empty.
void parse(std::string_view input, const Path& folder);

inline Path write(const Path& path, std::string_view contents) {
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

/// Cuts the text before the first NUL off `input`, so that one input can hold several files.
inline std::string_view take_text(std::string_view& input) {
  const std::string_view text = input.substr(0, input.find('\0'));
  input.remove_prefix(std::min(text.size() + 1, input.size()));
  return text;
}

}  // namespace blockdraft::fuzz
