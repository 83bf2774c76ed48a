#include "train/checkpoint/checkpoint.h"

#include <fstream>

#include "support/backends.h"
#include "support/folder.h"

namespace blockdraft {
namespace {

namespace fs = std::filesystem;

class CheckpointTest : public ::testing::Test {
 protected:
  static constexpr int64_t kSize = 10;

  /// Of the vector 1, 2, ... padded with zeros.
  static at::Tensor shard(int64_t rank, int64_t workers) {
    const int64_t length = (kSize + workers - 1) / workers;
    return at::pad(at::arange(1, kSize + 1, at::kFloat), {0, length * workers - kSize}).view({workers, length})[rank];
  }

  void save(int64_t step, int64_t workers, int64_t written) const {
    for (int64_t rank = 0; rank < written; ++rank) {
      checkpoints.save(step, {{{"master.0", shard(rank, workers)}, {"updates", at::full({}, 7.F)}}, rank, workers});
    }
  }

  int64_t recover() {
    return checkpoints.recover([&](const std::string& text) { warnings.push_back(text); });
  }

  testing::TemporaryFolder folder;
  Checkpoints checkpoints{folder.path()};
  std::vector<std::string> warnings;
};

TEST_F(CheckpointTest, AnyNumberOfWorkersReadsAnyOther) {
  for (int64_t writers = 1; writers <= 5; ++writers) {
    save(writers, writers, writers);
    for (int64_t readers = 1; readers <= 5; ++readers) {
      for (int64_t rank = 0; rank < readers; ++rank) {
        StatePart part{{{"master.0", at::rand_like(shard(rank, readers))}, {"updates", at::zeros({})}}, rank, readers};
        checkpoints.restore(writers, part);
        EXPECT_TRUE(part.tensors["master.0"].equal(shard(rank, readers)));
        EXPECT_EQ(part.tensors["updates"].item<float>(), 7);
      }
    }
  }
}

TEST_F(CheckpointTest, WholeVersionsAreKeptApartOrAveraged) {
  for (int64_t rank = 0; rank < 2; ++rank) checkpoints.save(1, {{{"v", at::ones({3}) * (rank + 1)}}, rank, 2, true});
  const at::Tensor values = at::empty({3});
  checkpoints.restore(1, {{{"v", values}}, 1, 2, true});
  EXPECT_TRUE(values.equal(at::full({3}, 2.F)));
  checkpoints.restore(1, {{{"v", values}}, 1, 3, true});
  EXPECT_TRUE(values.equal(at::full({3}, 1.5F)));
}

TEST_F(CheckpointTest, AnIncompleteOneIsNeitherResumedNorCounted) {
  save(1, 2, 2);
  save(2, 2, 2);
  save(3, 2, 1);
  checkpoints.prune(1);
  EXPECT_EQ(checkpoints.complete_steps(), std::vector<int64_t>{2});
  EXPECT_EQ(recover(), 2);
  EXPECT_FALSE(fs::exists(folder / "step-00000003"));
}

TEST_F(CheckpointTest, EveryChangedByteIsFound) {
  save(1, 1, 1);
  const Path path = folder / "step-00000001/part-0-of-1.safetensors";
  const std::string saved(MappedFile(path).text());
  for (size_t place = 0; place < saved.size(); ++place) {
    std::string changed = saved;
    changed[place] ^= 1;
    std::ofstream(path, std::ios::binary) << changed;
    EXPECT_NE(testing::refusal([&] { verify_checkpoint_file(path); }), "") << "byte " << place;
  }
}

TEST_F(CheckpointTest, ATensorOfAnotherKindIsRefused) {
  const std::vector<at::Tensor> kinds{at::zeros({}), at::zeros({4}), at::zeros({2, 2}), at::zeros({4}, at::kInt)};
  for (size_t stored = 0; stored < kinds.size(); ++stored) {
    checkpoints.save(1, {{{"v", kinds[stored]}}, 0, 1});
    for (const size_t wanted : {0, 1}) {
      const std::string message = testing::refusal([&] { checkpoints.restore(1, {{{"v", kinds[wanted]}}, 0, 1}); });
      EXPECT_EQ(message.ends_with("not of this run."), stored != wanted) << message;
    }
  }
}

TEST_F(CheckpointTest, IfAllAreDamagedNoneIsTouched) {
  save(1, 2, 2);
  const Path step = folder / "step-00000001";
  fs::copy_file(step / "part-0-of-2.safetensors", step / "part-1-of-2.safetensors",
                fs::copy_options::overwrite_existing);
  EXPECT_NE(testing::refusal([&] { recover(); }).find("Every checkpoint"), std::string::npos);
  EXPECT_EQ(checkpoints.complete_steps().size(), 1);
}

}  // namespace
}  // namespace blockdraft
