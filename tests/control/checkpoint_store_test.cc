#include <gtest/gtest.h>

#include <filesystem>
#include <limits>
#include <numeric>

#include "base/temporary_folder.h"
#include "carrier/checkpoint/store.h"
#include "carrier/session/session.h"
#include "tests/control/ranks.h"

namespace sortie {
namespace {

void on_stores(int ranks, const TemporaryFolder& out,
               const std::function<void(int rank, CheckpointStore&)>& body) {
  Socket listener = listen_on_loopback();
  const std::string master = listener.local_endpoint().text();
  std::vector<int> all(ranks);
  std::iota(all.begin(), all.end(), 0);
  on_ranks(all, [&](int rank) {
    Session session({.rank = rank,
                     .world_size = ranks,
                     .master = master,
                     .listener = rank == 0 ? listener.release() : -1});
    session.run([&] {
      CheckpointStore store(session.meeting(), out.path());
      body(rank, store);
      session.leave();
    });
  });
}

checkpoint::Manifest manifest_of_step(int64_t step) {
  checkpoint::Manifest manifest;
  manifest.set_of_script(true);
  manifest.set_step(step);
  return manifest;
}

template <typename Values>
StateItem item_of(const std::string& name, DType dtype, Values& values, int64_t first = 0) {
  return {name, kWeightSlot, Region::of(Range{first, std::ssize(values)}), values.data(), dtype};
}

TEST(CheckpointStore, ForeignMemoryOfAnyTypeComesBackOnAnotherNumberOfRanks) {
  const TemporaryFolder out;
  std::vector<uint16_t> halves(kPieceElements + 5);
  std::iota(halves.begin(), halves.end(), 0);
  on_stores(3, out, [&](int rank, CheckpointStore& store) {
    std::string note(rank + 1, 'x');
    std::vector<double> own{rank + 0.25, rank + 0.5};
    Inventory all{item_of("note " + std::to_string(rank), DType::kU8, note),
                  item_of("shared", DType::kBF16, halves),
                  item_of("split", DType::kF64, own, int64_t{2} * rank)};
    all[1].copies = {0, 1, 2};
    EXPECT_EQ(store.save(manifest_of_step(7), store.share_of(all), 1), "");
  });
  on_stores(2, out, [&](int rank, CheckpointStore& store) {
    std::vector<uint16_t> shared(halves.size());
    std::vector<double> own(3);
    const Inventory all{item_of("shared", DType::kBF16, shared),
                        item_of("split", DType::kF64, own, int64_t{3} * rank)};
    const auto stored =
        store.open_newest({.read = [&](StoredCheckpoint& one) { store.load(one, all); }});
    ASSERT_NE(stored, nullptr);
    EXPECT_EQ(shared, halves);
    EXPECT_EQ(own, (rank == 0 ? std::vector{0.25, 0.5, 1.25} : std::vector{1.5, 2.25, 2.5}));
    EXPECT_EQ(stored->read_bytes("note 2", kWeightSlot), "xxx");
    EXPECT_THROW(stored->read_bytes("note 3", kWeightSlot), DamagedCheckpoint);
    EXPECT_THROW(stored->read_bytes("split", kWeightSlot), DamagedCheckpoint);
  });
  // Each of the copies has saved a third.
  const std::string saved = checkpoint_path(out.path("checkpoints"), 7);
  for (const char* file : {"/rank-00000.safetensors", "/rank-00002.safetensors"}) {
    EXPECT_NEAR(std::filesystem::file_size(saved + file), halves.size() * 2 / 3.0, 1000);
  }
}

TEST(CheckpointStore, AWeightThatIsNotFiniteOnOneRankLeavesTheEarlierCheckpoint) {
  const TemporaryFolder out;
  on_stores(2, out, [&](int rank, CheckpointStore& store) {
    std::vector<float> values{1, 2};
    Inventory all{item_of("w", DType::kF32, values, int64_t{2} * rank)};
    all[0].must_be_finite = true;
    EXPECT_EQ(store.save(manifest_of_step(1), all, 1), "");
    if (rank == 1) values[1] = std::numeric_limits<float>::infinity();
    EXPECT_EQ(store.save(manifest_of_step(2), all, 1), "parameter \"w\" is not finite.");
  });
  EXPECT_EQ(names_in_folder(out.path("checkpoints")), std::vector<std::string>{"step-00000001"});
}

}  // namespace
}  // namespace sortie
