#include "tools/doctor/doctor.h"

#include "support/backends.h"
#include "support/bad_copy.h"
#include "support/folder.h"
#include "tools/doctor/disk_checks.h"
#include "train/run/run_folder.h"

namespace blockdraft::testing {
namespace {

TEST(Doctor, NamesABadCopyAndNothingElse) {
  const TemporaryFolder folder;
  std::vector<std::string> failures;
  for (const doctor::Check& check :
       doctor::check_machine({.devices = {at::kCPU}, .folder = folder.path(), .copy = bad_copy})) {
    if (!check.passed) failures.push_back(check.name + ": " + check.detail);
  }
  ASSERT_EQ(failures.size(), 1) << join(failures, "\n");
  EXPECT_TRUE(failures[0].starts_with("copy from cpu to cpu: A direct copy failed: 1 of ")) << failures[0];
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(Doctor, FailsOnAFolderThatCannotBeWritten) {
  const TemporaryFolder folder;
  const doctor::Check check = doctor::check_disk(folder / "absent");
  EXPECT_FALSE(check.passed);
  EXPECT_TRUE(check.detail.starts_with("Cannot write in ")) << check.detail;
}

TEST(Locks, AreBusyOnlyIfAnotherHoldsThem) {
  EXPECT_EQ(lock_failure(EWOULDBLOCK), Lock::kBusy);
  for (const int error : {ENOSYS, ENOLCK, EOPNOTSUPP}) EXPECT_EQ(lock_failure(error), Lock::kUnsupported);
}

}  // namespace
}  // namespace blockdraft::testing
