#include "tools/doctor/check.h"

#include <c10/util/Exception.h>

#include "base/units.h"

namespace blockdraft::doctor {

Check run_check(std::string name, const std::function<std::string()>& work) {
  Check check{.name = std::move(name)};
  try {
    check.detail = work();
    check.passed = true;
  } catch (const c10::Error& error) {
    check.detail = error.what_without_backtrace();
  } catch (const std::exception& error) {
    check.detail = error.what();
  }
  return check;
}

std::string gigabytes_per_second(double bytes_per_second) {
  return decimal(bytes_per_second / 1e9, bytes_per_second < 1e10 ? 2 : 0) + " GB/s";
}

}  // namespace blockdraft::doctor
