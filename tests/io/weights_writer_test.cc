#include "runtime/io/weights_writer.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <span>

#include "base/temporary_folder.h"
#include "runtime/io/weights.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

// A rename that fails leaves what a kill before it would.
TEST(WeightsWriter, OldAndNewShardsNeverLoadTogether) {
  const TemporaryFolder folder;
  const auto save = [&](float value) {
    WeightsWriter writer(folder.path(), {{"a", {DType::kF32, {1}}}, {"b", {DType::kF32, {1}}}},
                         sizeof value);
    for (const int entry : {0, 1}) writer.write(entry, 0, std::as_bytes(std::span(&value, 1)));
    writer.publish();
  };
  save(1);
  const std::string second = folder.path("model-00002-of-00002.safetensors");
  std::filesystem::rename(second, folder.path("old"));
  std::filesystem::create_directory(second);
  EXPECT_THROW(save(2), RunError);
  std::filesystem::remove(second);
  std::filesystem::rename(folder.path("old"), second);
  EXPECT_THROW(WeightFiles::in_folder(folder.path()), InputError);
  save(3);
  EXPECT_NE(WeightFiles::in_folder(folder.path()), nullptr);
}

}  // namespace
}  // namespace sortie
