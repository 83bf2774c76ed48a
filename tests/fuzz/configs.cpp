// A target's config, then a drafter's. A drafter that is accepted must mean the same after it is written and read
// again.
#include "drafter/io/ambiguities.h"
#include "drafter/io/layout.h"
#include "fuzz/input.h"
#include "target/config.h"

void blockdraft::fuzz::parse(std::string_view input, const Path& folder) {
  const Path file = write(folder / "config.json", take_text(input));
  const TargetConfig target = TargetConfig::read(folder);
  write(file, input);
  const DrafterConfig drafter = read_drafter_config(folder, target);
  const std::vector<int64_t> sizes = bucket_sizes(drafter);
  find_ambiguities(Config::read(file));

  write(file, zlab_config(drafter, target).dump());
  try {
    const DrafterConfig again = read_drafter_config(folder, target);
    TORCH_CHECK(served_settings(again) == served_settings(drafter) && bucket_sizes(again) == sizes);
  } catch (const UserError& refusal) {
    TORCH_CHECK(false, "Our own config was refused: ", refusal.what());
  }
}
