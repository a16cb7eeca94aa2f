#include "runtime/comm/shared_memory.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>

#include "runtime/comm/byte_queue.h"
#include "tests/comm/test_rank.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

TEST(SharedMemory, StartsZeroedAndOutlivesItsCreator) {
  std::optional<SharedMemory> created(std::in_place, 5000);
  const SharedMemory mapped(created->address());
  ASSERT_EQ(mapped.bytes().size(), 5000);
  EXPECT_EQ(std::ranges::count(mapped.bytes(), std::byte{0}), 5000);
  created->bytes().back() = std::byte{7};
  created.reset();
  EXPECT_EQ(mapped.bytes().back(), std::byte{7});
}

TEST(SharedMemory, IsForItsUserAlone) {
  const SharedMemory memory(1);
  const std::string path = memory.address().substr(0, memory.address().find(' '));
  struct stat status {};
  ASSERT_EQ(stat(path.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600);
}

TEST(SharedMemory, AStaleAddressNeverMapsTheNextUserOfItsDescriptor) {
  const std::string stale = SharedMemory(1).address();
  EXPECT_TRUE(throws_with<RunError>([&] { SharedMemory{stale}; }, {"cannot map", stale}));
  const SharedMemory next(1);
  EXPECT_TRUE(throws_with<RunError>([&] { SharedMemory{stale}; }, {"no longer holds"}));
  EXPECT_TRUE(throws_with<RunError>([] { SharedMemory{"rubbish"}; }, {"not an address"}));
}

TEST(SharedMemory, MoreThanTheHostHasIsAnError) {
  EXPECT_TRUE(throws_with<RunError>([] { SharedMemory{size_t{1} << 50}; }, {"this host has less"}));
}

TEST(Doorbell, ARingBeforeTheWaitEndsItAndIsUsedUp) {
  Doorbell doorbell;
  Doorbell(doorbell.address()).ring();
  EXPECT_NO_THROW(sleep_until_rung(doorbell));
  int polls = 0;
  doorbell.wait([&] { return ++polls < 0; }, {}, std::chrono::milliseconds(1));
  EXPECT_EQ(polls, 1);
}

TEST(Doorbell, SpinsUntilThePollSucceeds) {
  Doorbell doorbell;
  int polls = 0;
  doorbell.wait([&] { return ++polls == 100; }, std::chrono::seconds(60), std::chrono::seconds(60));
  EXPECT_EQ(polls, 100);
}

TEST(Doorbell, NoRingIsLostBetweenTwoSleepers) {
  constexpr int kTurns = 10'000;
  std::array<Doorbell, 2> bells;
  std::atomic<int> turn = 0;
  const auto play = [&](int player) {
    Doorbell other(bells[1 - player].address());
    for (int mine = player; mine < kTurns; mine += 2) {
      while (turn.load(std::memory_order_relaxed) != mine) {
        ASSERT_NO_THROW(sleep_until_rung(bells[player]));
      }
      turn.store(mine + 1, std::memory_order_relaxed);
      other.ring();
    }
  };
  const std::jthread second(play, 1);
  play(0);
}

TEST(ByteQueue, TakesWhatFitsAndWrapsAround) {
  const SharedMemory memory(ByteQueue::memory_for(128));
  ByteWriter writer(memory.bytes());
  ByteReader reader(memory.bytes());
  std::array<std::byte, 200> sent{};
  for (size_t at = 0; at < sent.size(); ++at) sent[at] = static_cast<std::byte>(at);
  std::array<std::byte, 200> received{};

  EXPECT_EQ(writer.write(sent), 128);
  EXPECT_FALSE(reader.has(1));
  writer.publish();
  EXPECT_EQ(reader.read(std::span(received).first(100)), 100);
  EXPECT_FALSE(writer.has_room(1));
  EXPECT_FALSE(reader.release());
  EXPECT_EQ(writer.write(std::span(sent).subspan(128)), 72);
  writer.publish();
  EXPECT_EQ(reader.read(std::span(received).subspan(100)), 100);
  EXPECT_EQ(received, sent);
  EXPECT_EQ(reader.read(received), 0);
}

TEST(ByteQueue, AWriterThatAskedIsRungOnce) {
  const SharedMemory memory(ByteQueue::memory_for(128));
  ByteWriter writer(memory.bytes());
  ByteReader reader(memory.bytes());
  std::array<std::byte, 128> data{};
  EXPECT_TRUE(writer.has_room_or_ask(128));
  writer.write(data);
  writer.publish();
  EXPECT_FALSE(writer.has_room_or_ask(1));
  reader.read(data);
  EXPECT_TRUE(reader.release());
  EXPECT_FALSE(reader.release());
  EXPECT_TRUE(writer.has_room(128));
}

}  // namespace
}  // namespace sortie
