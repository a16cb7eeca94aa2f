// The actor host, and the buses between hosts.

#include <gmock/gmock.h>
#include <sys/socket.h>

#include <atomic>
#include <filesystem>
#include <latch>
#include <memory>

#include "carrier/bus/message_bus.h"
#include "carrier/control/control.h"
#include "interceptors/actor_host.h"
#include "runtime/comm/memory_store.h"
#include "runtime/comm/peer_doorbells.h"
#include "tests/control/ranks.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

std::vector<int> open_descriptors() {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    descriptors.push_back(std::stoi(entry.path().filename()));
  }
  return descriptors;
}

int count_listeners() {
  int listeners = 0;
  for (const int fd : open_descriptors()) {
    int listens = 0;
    socklen_t size = sizeof listens;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) == 0) listeners += listens;
  }
  return listeners;
}

TEST(ActorHost, RunsActorsOnTheCallersThreadInTheOrderTheyGotMail) {
  int wakes = 0;
  ActorHost host([&] { ++wakes; }, false);
  std::vector<std::string> log;
  for (int id = 0; id < 3; ++id) {
    const auto behavior = [&, id, caller = std::this_thread::get_id()](const Message& message) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      log.push_back(std::to_string(id) + ":" + std::to_string(message.step));
      if (message.step == 1) host.deliver(1, {.step = 4});
    };
    EXPECT_EQ(host.spawn(behavior), id);
  }
  EXPECT_FALSE(host.run());
  host.deliver(2, {.step = 1});
  host.deliver(0, {.step = 2});
  host.deliver(0, {.step = 3});
  EXPECT_TRUE(log.empty());
  EXPECT_TRUE(host.run());
  EXPECT_THAT(log, ElementsAre("2:1", "0:2", "1:4", "0:3"));
  EXPECT_FALSE(host.run());
  EXPECT_EQ(wakes, 0);
}

TEST(ActorHost, AnActorsMailToItselfKeepsItsOrder) {
  ActorHost host([] {}, false);
  int64_t next = 0;
  host.spawn([&](const Message& message) {
    EXPECT_EQ(message.step, next++);
    if (message.step < 990) host.deliver(0, {.step = message.step + 10});
  });
  for (int step = 0; step < 10; ++step) host.deliver(0, {.step = step});
  host.run();
  EXPECT_EQ(next, 1000);
}

TEST(ActorHost, RethrowsWithTheTypeIntactBeforeAnyOtherActorRuns) {
  ActorHost host([] {}, false);
  int handled = 0;
  host.deliver(host.spawn([](const Message&) { throw PeerFailure("rank 3 died"); }), {});
  host.deliver(host.spawn([&](const Message&) { ++handled; }), {});
  EXPECT_TRUE(throws_with<PeerFailure>([&] { host.run(); }, {"rank 3 died"}));
  EXPECT_EQ(handled, 0);
  EXPECT_TRUE(host.run());
  EXPECT_EQ(handled, 1);
}

TEST(ActorHost, DropsPendingMailAndFreesItsBehaviorsOnAnyThread) {
  for (const bool networked : {false, true}) {
    const auto handled = std::make_shared<int>(0);
    auto host = std::make_unique<ActorHost>([] {}, networked);
    for (int i = 0; i < 300; ++i) {
      const int actor = host->spawn([handled](const Message&) { ++*handled; });
      if (i % 2 == 0) host->deliver(actor, {});
    }
    std::thread([&] { host.reset(); }).join();
    EXPECT_EQ(*handled, 0);
    EXPECT_EQ(handled.use_count(), 1);
  }
}

enum class Transport { kSharedMemory, kTcp };

// A rank as the carrier puts it together.
struct BusRank {
  BusRank(Transport transport, Store& store, int rank, const std::vector<int>& peers,
          const std::string& token = "secret")
      : host([this] { doorbell.ring(); }, transport == Transport::kTcp) {
    store.set(doorbell_key(rank), doorbell.address());
    const BusOptions options{rank, peers, store, doorbell,
                             [this](const Message& message) { received.push_back(message); }};
    bus = transport == Transport::kTcp ? connect_tcp_bus(options, host, "127.0.0.1", token)
                                       : connect_shared_memory_bus(options);
  }

  // Sleeps whenever nothing moves, so a ring that is lost fails the test.
  void run_until(const std::function<bool()>& done) {
    const Deadline deadline = deadline_after(kPatience);
    while (!done()) {
      doorbell.wait([&] { return bus->poll() || host.run() || done(); }, 0us, kPatience);
      if (std::chrono::steady_clock::now() > deadline) throw RunError("the doorbell did not ring");
    }
  }

  void await(size_t count) {
    run_until([&] { return received.size() >= count; });
  }

  Doorbell doorbell;
  ActorHost host;
  std::vector<Message> received;
  std::unique_ptr<MessageBus> bus;
};

Message numbered(int from, int number) {
  return {number % 2 == 0 ? Message::Kind::kDataIsReady : Message::Kind::kDataIsUseless,
          from,
          number + 1,
          number,
          (int64_t{1} << 40) + number,
          -number};
}

class Bus : public testing::TestWithParam<Transport> {
 protected:
  MemoryStore store_;
};

TEST_P(Bus, EveryPairKeepsItsOrderThroughABurstBeyondTheQueue) {
  constexpr int kBurst = 5000;
  const std::vector<std::vector<int>> peers = {{3, 1}, {0, 2, 3}, {1}, {1, 0}, {}};
  std::latch all_sent(5);
  std::atomic<int> unserved = 5;
  std::vector<std::unique_ptr<BusRank>> ranks(5);
  on_ranks({0, 1, 2, 3, 4}, [&](int rank) {
    ranks[rank] = std::make_unique<BusRank>(GetParam(), store_, rank, peers[rank]);
    BusRank& self = *ranks[rank];
    for (int i = 0; i < kBurst; ++i) {
      for (const int peer : peers[rank]) self.bus->send(peer, numbered(rank, i));
    }
    all_sent.arrive_and_wait();
    self.await(kBurst * peers[rank].size());
    // Its own overflow moves only while a rank polls, so all stay until the last is served.
    if (--unserved == 0) {
      for (const auto& other : ranks) other->doorbell.ring();
    }
    self.run_until([&] { return unserved == 0; });
    std::vector<int> next(5);
    for (const Message& message : self.received) {
      ASSERT_EQ(message, numbered(message.graph, next.at(message.graph)++));
    }
  });
}

TEST_P(Bus, AMessageTravelsWhileItsSenderComputes) {
  std::latch arrived(1);
  on_ranks({0, 1}, [&](int rank) {
    BusRank self(GetParam(), store_, rank, {1 - rank});
    if (rank == 0) {
      self.bus->send(1, numbered(0, 7));
      arrived.wait();
    } else {
      EXPECT_NO_THROW(self.await(1));
      arrived.count_down();
      EXPECT_THAT(self.received, ElementsAre(numbered(0, 7)));
    }
  });
}

TEST_P(Bus, StopsWithMessagesInFlightLeaveNothingOpen) {
  const size_t before = open_descriptors().size();
  for (int round = 0; round < 200; ++round) {
    MemoryStore store;
    std::latch connected(2);
    on_ranks({0, 1}, [&](int rank) {
      BusRank self(GetParam(), store, rank, {1 - rank});
      connected.arrive_and_wait();
      for (int i = 0; i < 10; ++i) self.bus->send(1 - rank, numbered(rank, i));
      if (round % 2 == rank) self.host.run();
    });
  }
  EXPECT_EQ(open_descriptors().size(), before);
}

TEST_P(Bus, ARankGoesOnAndShutsDownWhileItsPeerIsFrozenOrDead) {
  for (const bool killed : {false, true}) {
    const Socket listener = listen_on_loopback();
    const auto join = [&](int rank) {
      return join_job({.rank = rank,
                       .world_size = 2,
                       .master = listener.local_endpoint().text(),
                       .listener = rank == 0 ? listener.duplicate().release() : -1});
    };
    Child peer([&] {
      const auto control = join(1);
      BusRank self(GetParam(), *control, 1, {0});
      self.await(1);
      return raise(SIGSTOP) == 0;
    });
    const auto control = join(0);
    BusRank self(GetParam(), *control, 0, {1});
    self.bus->send(1, {});
    ASSERT_TRUE(peer.await_stop());
    if (killed) peer.signal(SIGKILL);
    for (int i = 0; i < 5000; ++i) self.bus->send(1, numbered(0, i));
    self.host.run();
    EXPECT_FALSE(self.bus->poll());
  }
}

INSTANTIATE_TEST_SUITE_P(Transports, Bus,
                         testing::Values(Transport::kSharedMemory, Transport::kTcp),
                         [](const testing::TestParamInfo<Transport>& info) {
                           return info.param == Transport::kTcp ? "Tcp" : "SharedMemory";
                         });

TEST(TcpBus, NothingListensOnceThePeersAreIn) {
  const int before = count_listeners();
  {
    const Socket listener = listen_on_loopback();
    ASSERT_EQ(count_listeners(), before + 1);
  }
  MemoryStore store;
  std::vector<std::unique_ptr<BusRank>> ranks(2);
  on_ranks({0, 1}, [&](int rank) {
    ranks[rank] = std::make_unique<BusRank>(Transport::kTcp, store, rank, std::vector{1 - rank});
    ranks[rank]->bus->send(1 - rank, {});
    ranks[rank]->await(1);
  });
  EXPECT_EQ(count_listeners(), before);
}

TEST(TcpBus, ACallerWithAnotherSecretIsTurnedAwayAndTheRealPeerStillGetsIn) {
  MemoryStore store;
  on_ranks({0, 1}, [&](int rank) {
    if (rank == 1) {
      EXPECT_TRUE(throws_with<RunError>([&] { BusRank(Transport::kTcp, store, 1, {0}, "other"); },
                                        {"cannot connect to rank 0", "another secret"}));
    }
    BusRank self(Transport::kTcp, store, rank, {1 - rank});
    if (rank == 0) {
      self.bus->send(1, numbered(0, 1));
      store.get("arrived");
    } else {
      self.await(1);
      store.set("arrived", "");
      EXPECT_THAT(self.received, ElementsAre(numbered(0, 1)));
    }
  });
}

}  // namespace
}  // namespace sortie
