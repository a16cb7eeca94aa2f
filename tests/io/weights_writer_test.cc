#include "runtime/io/weights_writer.h"

#include <gtest/gtest.h>

#include <span>

#include "base/temporary_folder.h"
#include "runtime/io/weights.h"
#include "tests/io/files.h"

namespace sortie {
namespace {

TEST(WeightsWriter, AShardIsClosedOnceItIsFull) {
  const TemporaryFolder folder;
  constexpr int kShards = 100;
  constexpr float kValue = 3;
  std::vector<WeightsWriter::Entry> entries;
  entries.reserve(kShards);
  for (int i = 0; i < kShards; ++i) entries.push_back({std::to_string(i), {DType::kF32, {1}}});
  {
    const ScopedLimit few(RLIMIT_NOFILE, kShards / 2);
    WeightsWriter writer(folder.path(), entries, sizeof kValue);
    for (int i = 0; i < kShards; ++i) writer.write(i, 0, std::as_bytes(std::span(&kValue, 1)));
    writer.publish();
  }
  EXPECT_EQ(std::ssize(WeightFiles::in_folder(folder.path())->names()), kShards);
}

}  // namespace
}  // namespace sortie
