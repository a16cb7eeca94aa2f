#include <gmock/gmock.h>

#include "base/mesh.h"
#include "base/shard.h"
#include "base/text.h"

namespace sortie {
namespace {

using testing::ElementsAre;

using Numbers = std::array<int, 4>;

Degrees degrees(const Numbers& numbers) {
  Degrees given;
  given.items = numbers;
  return given;
}

TEST(Mesh, TheDefaultOrderVariesMpFastest) {
  const RankMesh mesh(degrees({2, 2, 1, 2}));
  const std::vector<Numbers> wanted{{0, 0, 0, 0}, {0, 0, 0, 1}, {0, 1, 0, 0}, {0, 1, 0, 1},
                                    {1, 0, 0, 0}, {1, 0, 0, 1}, {1, 1, 0, 0}, {1, 1, 0, 1}};
  ASSERT_EQ(mesh.size(), 8);
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_EQ(mesh.coordinates_of(rank).items, wanted[rank]);
    EXPECT_EQ(mesh.rank_of({{wanted[rank]}}), rank);
  }
  EXPECT_THAT(mesh.group(5, Axis::kDp), ElementsAre(1, 5));
  EXPECT_THAT(mesh.group(5, Axis::kPp), ElementsAre(5, 7));
  EXPECT_THAT(mesh.group(5, Axis::kSharding), ElementsAre(5));
  EXPECT_THAT(mesh.group(5, Axis::kMp), ElementsAre(4, 5));
}

TEST(Mesh, AnotherOrderMovesTheGroups) {
  const RankMesh mesh(degrees({2, 2, 1, 2}), {Axis::kPp, Axis::kMp, Axis::kSharding, Axis::kDp});
  const std::vector<Numbers> wanted{{0, 0, 0, 0}, {1, 0, 0, 0}, {0, 0, 0, 1}, {1, 0, 0, 1},
                                    {0, 1, 0, 0}, {1, 1, 0, 0}, {0, 1, 0, 1}, {1, 1, 0, 1}};
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_EQ(mesh.coordinates_of(rank).items, wanted[rank]);
    EXPECT_EQ(mesh.rank_of({{wanted[rank]}}), rank);
  }
  EXPECT_THAT(mesh.group(5, Axis::kDp), ElementsAre(4, 5));
  EXPECT_THAT(mesh.group(5, Axis::kPp), ElementsAre(1, 5));
  EXPECT_THAT(mesh.group(5, Axis::kMp), ElementsAre(5, 7));
}

TEST(Mesh, AGroupListsItsMembersByTheirIndexInAnyOrderOfTheAxes) {
  const RankMesh mesh(degrees({2, 2, 3, 1}), {Axis::kSharding, Axis::kPp, Axis::kMp, Axis::kDp});
  const std::vector<int> replicas = mesh.group(7, group::kReplicas);
  EXPECT_THAT(replicas, ElementsAre(2, 6, 10, 3, 7, 11));
  for (int index = 0; index < mesh.degrees().replicas(); ++index) {
    EXPECT_EQ(mesh.degrees().index(mesh.coordinates_of(replicas[index]), group::kReplicas), index);
  }
  EXPECT_THAT(mesh.degrees().spread(group::kAll).names(), ElementsAre("dp", "pp", "sharding"));
}

TEST(Shard, ReplicasAndMicroBatchesTakeEveryRowOnceAndInOrder) {
  for (const int64_t rows : {0, 1, 8, 22}) {
    for (const int replicas : {1, 3}) {
      for (const int parts : {1, 3, 8}) {
        int64_t next = 0;
        for (int i = 0; i < replicas * parts; ++i) {
          const Range range = micro_batch_rows(rows, replicas, i / parts, parts, i % parts);
          EXPECT_EQ(range.begin, next);
          next = range.end();
        }
        EXPECT_EQ(next, rows);
      }
    }
  }
}

TEST(Shard, EachGroupIsCutAlikeAtMultiplesOfTheUnit) {
  const auto places = [](int rank) {
    const Shard shard({1, 12}, {.axis = 1, .groups = 2, .unit = 2}, 2, rank);
    std::vector<int64_t> found(shard.local().elements());
    for (int64_t i = 0; i < std::ssize(found); ++i) found[i] = shard.locate(i, 1).begin;
    return found;
  };
  EXPECT_THAT(places(0), ElementsAre(0, 1, 2, 3, 6, 7, 8, 9));
  EXPECT_THAT(places(1), ElementsAre(4, 5, 10, 11));
}

TEST(Text, SuggestsTheNearestNameOrListsTheChoices) {
  EXPECT_EQ(suggest("linaer", {"relu", "linear"}), " Did you mean \"linear\"?");
  EXPECT_EQ(suggest("GELU", {"relu", "gelu"}), " Did you mean \"gelu\"?");
  EXPECT_EQ(suggest("zzzzz", {"sgd", "adamw"}), " Choose from \"sgd\", \"adamw\".");
  EXPECT_EQ(suggest("x", {}), "");
}

TEST(Text, AQuotedNameCannotForgeALineOrMoveTheCursor) {
  EXPECT_EQ(quote("a\"\n\x1b[2Jé"), "\"a\\\"\\n\\x1b[2Jé\"");
}

TEST(Text, WideControlsAndStrayBytesAreSpeltOutButOtherScriptsStay) {
  // NOLINTNEXTLINE(misc-misleading-bidirectional)
  EXPECT_EQ(printable("\xc2\x9b \xe2\x80\xae \xe2\x81\xa6 \xd8\x9c \xe2\x80\x8f \xe2\x80\xa8 \x9b"),
            R"(\u009b \u202e \u2066 \u061c \u200f \u2028 \x9b)");
  EXPECT_EQ(printable("Û ‛ שלום 层 🙂"),
            "Û ‛ שלום 层 🙂");  // the first two end in the byte 9b
}

}  // namespace
}  // namespace sortie
