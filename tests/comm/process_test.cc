// Rings whose peer is a real process, which can freeze and die.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <map>
#include <mutex>

#include "runtime/comm/shared_memory.h"
#include "tests/comm/test_rank.h"
#include "tests/control/ranks.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

using Bytes = std::vector<std::byte>;

constexpr size_t kMoreThanSocketsHold = size_t{64} << 20;  // more than sockets hold

// The store of two processes: each tells the other what it sets.
class PairStore : public Store {
 public:
  explicit PairStore(int socket) : socket_(socket) {
    const timeval deadline{.tv_sec = 60};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &deadline, sizeof deadline);
  }
  ~PairStore() override { close(socket_); }

  void set(const std::string& key, const std::string& value) override {
    const std::string packet = key + '\n' + value;
    send(socket_, packet.data(), packet.size(), MSG_NOSIGNAL);
  }

  std::string get(const std::string& key) override {
    while (!values_.contains(key)) {
      std::string packet(1024, '\0');
      const ssize_t size = recv(socket_, packet.data(), packet.size(), 0);
      if (size <= 0) throw RunError("the other process never set " + key);
      packet.resize(size);
      values_[packet.substr(0, packet.find('\n'))] = packet.substr(packet.find('\n') + 1);
    }
    return values_[key];
  }

 private:
  int socket_;
  std::map<std::string, std::string> values_;
};

// Member 1 of two, in a child process. The test is member 0.
class Peer {
 public:
  Peer(MakeLibrary make, const std::function<void(TestRank&, Store&)>& body) {
    std::array<int, 2> sockets{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) != 0 || (process_ = fork()) < 0) {
      throw std::runtime_error("cannot start a process");
    }
    const int index = process_ == 0 ? 1 : 0;
    close(sockets[1 - index]);
    store_ = std::make_unique<PairStore>(sockets[index]);
    if (index == 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      TestRank rank(make, *store_, 1, 2);
      body(rank, *store_);
    } catch (const std::exception&) {
      _exit(1);
    }
    _exit(0);
  }

  ~Peer() { kill(); }

  Store& store() { return *store_; }

  bool froze() const {
    int status = 0;
    return waitpid(process_, &status, WUNTRACED) == process_ && WIFSTOPPED(status);
  }

  void kill() {
    if (process_ <= 0) return;
    ::kill(process_, SIGKILL);
    waitpid(std::exchange(process_, 0), nullptr, 0);
  }

 private:
  pid_t process_ = 0;
  std::unique_ptr<PairStore> store_;
};

void freeze_while_receiving(TestRank& rank, Store& /*store*/) {
  Ring& link = rank.link(0, 1);
  rank.group();
  Bytes data(kMoreThanSocketsHold);
  link.receive(data);
  raise(SIGSTOP);
}

TEST(TcpProcesses, WhatAPeerSentOutlivesIt) {
  Peer peer(make_tcp_library, [](TestRank& rank, Store& store) {
    const Bytes data(1000, std::byte{7});
    rank.finish(rank.link(1, 0).send(data));
    rank.close_rings();
    store.set("closed", "");
  });
  TestRank rank(make_tcp_library, peer.store(), 0, 2);
  Ring& link = rank.link(1, 0);
  peer.store().get("closed");
  peer.kill();
  Bytes data(1000);
  rank.finish(link.receive(data));
  EXPECT_EQ(data, Bytes(1000, std::byte{7}));
}

TEST(SharedProcesses, WhatAPeerSentOutlivesIt) {
  Peer peer(make_shared_memory_library, [](TestRank& rank, Store& store) {
    Ring& link = rank.link(1, 0);
    float value = 2;
    rank.finish(rank.group().all_reduce(&value, &value, 1, DType::kF32));
    rank.finish(link.send(std::as_bytes(std::span(&value, 1))));
    store.set("host", SharedMemory::host_identity());
  });
  TestRank rank(make_shared_memory_library, peer.store(), 0, 2);
  Ring& link = rank.link(1, 0);
  float value = 3;
  rank.finish(rank.group().all_reduce(&value, &value, 1, DType::kF32));
  EXPECT_EQ(value, 5);
  EXPECT_EQ(peer.store().get("host"), SharedMemory::host_identity());
  peer.kill();
  float received = 0;
  EXPECT_TRUE(link.receive(std::as_writable_bytes(std::span(&received, 1))).done());
  EXPECT_EQ(received, 5);
}

TEST(TcpProcesses, RingsCloseWhileTheirPeerIsFrozen) {
  Peer peer(make_tcp_library, freeze_while_receiving);
  const Bytes data(kMoreThanSocketsHold);
  float value = 1;
  TestRank rank(make_tcp_library, peer.store(), 0, 2);
  Ring& link = rank.link(0, 1);
  Ring& group = rank.group();
  ASSERT_TRUE(peer.froze());
  const Event sent = link.send(data);
  const Event summed = group.all_reduce(&value, &value, 1, DType::kF32);
  EXPECT_FALSE(sent.done() || summed.done());
  rank.close_rings();
}

TEST(TcpProcesses, APeerKilledWhileItReceivesIsNamed) {
  Peer peer(make_tcp_library, freeze_while_receiving);
  const Bytes data(kMoreThanSocketsHold);
  TestRank rank(make_tcp_library, peer.store(), 0, 2);
  Ring& link = rank.link(0, 1);
  rank.group();
  ASSERT_TRUE(peer.froze());
  const Event sent = link.send(data);
  peer.kill();
  EXPECT_TRUE(throws_with<RunError>([&] { rank.finish(sent); }, {"\"link 0 to 1\"", "rank 11"}));
}

TEST(TcpProcesses, APeerThatFailsHalfWayThroughAMessageIsNamed) {
  Peer peer(make_tcp_library, [](TestRank& rank, Store& /*store*/) {
    auto* data = static_cast<std::byte*>(
        mmap(nullptr, kMoreThanSocketsHold, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(data, kMoreThanSocketsHold / 2, PROT_READ);
    rank.finish(rank.link(1, 0).send({data, kMoreThanSocketsHold}));
  });
  Bytes data(kMoreThanSocketsHold, std::byte{1});
  TestRank rank(make_tcp_library, peer.store(), 0, 2);
  const Event received = rank.link(1, 0).receive(data);
  EXPECT_TRUE(throws_with<RunError>([&] { rank.finish(received); }, {"link 1 to 0", "rank 11"}));
  EXPECT_EQ(data.front(), std::byte{0});
}

TEST(TcpProcesses, OperationsOnADeadPeerFailWithoutASignal) {
  Peer peer(make_tcp_library, freeze_while_receiving);
  const Bytes data(100);
  TestRank rank(make_tcp_library, peer.store(), 0, 2);
  Ring& link = rank.link(0, 1);
  rank.group();
  ASSERT_TRUE(peer.froze());
  peer.kill();
  Event last;
  for (int count = 0; count < 100; ++count) last = link.send(data);
  EXPECT_TRUE(throws_with<RunError>([&] { rank.finish(last); }, {"lost", "rank 11"}));
}

TEST(TcpGroups, SurvivorsNameTheMemberThatVanished) {
  run_ranks(make_tcp_library, 4, [](TestRank& rank) {
    Ring& group = rank.group();
    std::vector<float> values(100'000);
    Event event;
    if (rank.index != 2) {
      event = group.all_reduce(values.data(), values.data(), values.size(), DType::kF32);
    }
    rank.meet();
    if (rank.index == 2) {
      rank.close_rings();
    } else {
      EXPECT_TRUE(throws_with<RunError>([&] { rank.finish(event); }, {"\"group\"", "rank 12"}));
    }
    rank.meet();
    rank.close_rings();
  });
}

TEST(Connecting, AMemberThatNeverComesIsNamed) {
  for (const MakeLibrary make : {make_shared_memory_library, make_tcp_library}) {
    MemoryStore store(std::chrono::milliseconds(1));
    TestRank rank(make, store, 0, 2);
    EXPECT_TRUE(throws_with<RunError>([&] { rank.group(); }, {"connect ring \"group\"", "11"}));
    EXPECT_TRUE(throws_with<RunError>([&] { rank.link(0, 1); }, {"connect ring \"link", "11"}));
    EXPECT_TRUE(throws_with<RunError>([&] { rank.link(1, 0); }, {"connect ring \"link", "11"}));
  }
}

TEST(Connecting, ALinkRefusesASenderWithAnotherSecret) {
  Peer peer(make_tcp_library, [](TestRank& rank, Store& /*store*/) { rank.link(0, 1); });
  TestRank rank([](const RingContext& context) { return make_network_library(context, "wrong"); },
                peer.store(), 0, 2);
  EXPECT_TRUE(throws_with<RunError>([&] { rank.link(0, 1); }, {"rank 11", "another secret"}));
}

// Before an address is known to the other members, strangers call it: one hangs up, one talks, and
// more than a gate has room for stay silent.
class WatchedStore : public MemoryStore {
 public:
  void set(const std::string& key, const std::string& value) override {
    if (value.starts_with("127.0.0.1:")) {
      const Deadline deadline = deadline_after(std::chrono::seconds(60));
      const auto call = [&] { return Socket::connect(Endpoint::parse(value), deadline); };
      const std::scoped_lock lock(strangers_mutex_);
      call();
      strangers.emplace_back(call()).write(std::string(100, '\x7f'), deadline);
      for (int i = 0; i < 130; ++i) strangers.push_back(call());
    }
    MemoryStore::set(key, value);
  }

  std::vector<Socket> strangers;

 private:
  std::mutex strangers_mutex_;
};

TEST(Connecting, StrangersNeitherEndAGroupNorJoinIt) {
  WatchedStore store;
  std::barrier done(3);
  on_ranks({0, 1, 2}, [&](int index) {
    TestRank rank(make_tcp_library, store, index, 3);
    float value = static_cast<float>(1 << index);
    rank.finish(rank.group().all_reduce(&value, &value, 1, DType::kF32));
    EXPECT_EQ(value, 7);
    done.arrive_and_wait();
  });
  EXPECT_EQ(store.strangers.size(), 3 * 131);  // one address for each pair
}

TEST(Connecting, AGroupRefusesAMemberWithAnotherSecret) {
  Peer peer(make_tcp_library, [](TestRank& rank, Store& /*store*/) { rank.group(); });
  TestRank rank([](const RingContext& context) { return make_network_library(context, "wrong"); },
                peer.store(), 0, 2);
  EXPECT_TRUE(throws_with<RunError>([&] { rank.group(); }, {"rank 11", "another secret"}));
}

}  // namespace
}  // namespace sortie
