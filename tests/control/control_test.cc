#include "carrier/control/control.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <atomic>
#include <latch>

#include "carrier/control/greeting.h"
#include "tests/control/ranks.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// Short, yet far above what a loaded machine delays a thread by.
constexpr std::chrono::milliseconds kShortTimeout = 1s;

// A job's master port, held by the test from start to end.
class Job {
 public:
  explicit Job(int world_size, Socket listener = listen_on_loopback())
      : listener_(std::move(listener)) {
    common.world_size = world_size;
    common.master = master().text();
    common.token = "secret";
    common.fingerprint = {{"job", "1234"}, {"version", "1.0"}};
  }

  Endpoint master() const { return listener_.local_endpoint(); }

  ControlOptions options(int rank) const {
    ControlOptions options = common;
    options.rank = rank;
    if (rank == 0) options.listener = listener_.duplicate().release();
    return options;
  }

  std::unique_ptr<Control> join(int rank) const { return join_job(options(rank)); }

  // The ranks' controls, by rank; null for those that are not listed.
  std::vector<std::unique_ptr<Control>> join_all(const std::vector<int>& ranks) const {
    std::vector<std::unique_ptr<Control>> controls(common.world_size);
    on_ranks(ranks, [&](int rank) { controls[rank] = join(rank); });
    for (const int rank : ranks) {
      if (!controls[rank]) throw RunError("a rank did not join");
    }
    return controls;
  }

  ControlOptions common;

 private:
  Socket listener_;
};

// Waits for the job to fail, and says how this rank sees it.
std::string verdict_of(const Control& control) {
  std::string verdict;
  eventually([&] {
    try {
      control.check();
    } catch (const PeerFailure& failure) {
      verdict = failure.what();
    } catch (const RunError& failure) {
      verdict = std::string("own: ") + failure.what();
    }
    return !verdict.empty();
  });
  return verdict;
}

class FixedWitness final : public Witness {
 public:
  explicit FixedWitness(Activity activity) : activity_(std::move(activity)) {}
  std::optional<Activity> testify() override { return activity_; }

 private:
  Activity activity_;
};

FixedWitness waiting({"waits", true});
FixedWitness computing({"computes"});

// All that arrives before the other end closes.
std::string read_to_end(const Socket& socket) {
  std::string bytes;
  EXPECT_TRUE(throws_with<RunError>(
      [&] {
        while (true) bytes += socket.read(1, deadline_after(kPatience));
      },
      {"closed"}));
  return bytes;
}

TEST(Endpoint, ReadsNamesAndBothKindsOfAddress) {
  EXPECT_EQ(Endpoint::parse("node-1:29500"), (Endpoint{"node-1", 29500}));
  EXPECT_EQ(Endpoint::parse("[::1]:65535"), (Endpoint{"::1", 65535}));
  EXPECT_EQ(Endpoint::parse("[::1]:80").text(), "[::1]:80");
  for (const char* host : {"127.0.0.1", "127.8.0.1", "::1"}) {
    EXPECT_TRUE(Endpoint{host}.is_loopback()) << host;
  }
  for (const char* host : {"0.0.0.0", "::", "128.0.0.1", "127.example"}) {
    EXPECT_FALSE(Endpoint{host}.is_loopback()) << host;
  }
}

TEST(Endpoint, SaysWhatIsWrongWithAnAddress) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"", "has no port"},    {"node", "has no port"},  {"[::1]", "has no port"},
      {":80", "has no host"}, {"[]:80", "has no host"}, {"::1:80", "brackets"},
      {"a:", "1 to 65535"},   {"a:0", "1 to 65535"},    {"a:65536", "1 to 65535"},
      {"a:-1", "1 to 65535"}, {"a:80\n", R"("a:80\n")"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(
        throws_with<InputError>([&] { Endpoint::parse(bad.first); }, {bad.second, "HOST:PORT"}));
  }
}

TEST(Socket, WaitsEndAtTheirDeadlineAndAClosedPeerRaisesNoSignal) {
  const Socket listener = listen_on_loopback();
  const Socket caller = Socket::connect(listener.local_endpoint(), deadline_after(kPatience));
  EXPECT_NE(fcntl(caller.fd(), F_GETFD) & FD_CLOEXEC, 0);
  EXPECT_TRUE(throws_with<RunError>([&] { caller.read(1, deadline_after(10ms)); }, {"no answer"}));
  ASSERT_TRUE(eventually([&] { return static_cast<bool>(listener.accept()); }));
  EXPECT_TRUE(eventually([&] { return !caller.write_some("x"); }));
  EXPECT_FALSE(caller.write_some("x"));
}

TEST(Rendezvous, RanksMayStartBeforeTheMasterListens) {
  Socket bound(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int fd = bound.fd();
  ASSERT_EQ(bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  const Job job(4, std::move(bound));
  on_ranks({3, 2, 1, 0}, [&](int rank) {
    if (rank == 0) {
      std::this_thread::sleep_for(50ms);
      ASSERT_EQ(listen(fd, 8), 0);
    }
    const auto control = job.join(rank);
    EXPECT_EQ(control->local_address(), "127.0.0.1");
    control->finish({});
  });
}

TEST(Rendezvous, AllRanksListTheMissingOnes) {
  Job job(8);
  job.common.rendezvous_timeout = kShortTimeout;
  on_ranks({0, 2, 6}, [&](int rank) {
    EXPECT_TRUE(throws_with<RunError>([&] { job.join(rank); }, {"ranks 1, 3-5, 7 are missing"}));
  });
}

TEST(Rendezvous, AMasterThatNeverAnswersIsMissing) {
  Job job(2);
  job.common.rendezvous_timeout = 50ms;
  EXPECT_TRUE(throws_with<RunError>([&] { job.join(1); },
                                    {"rank 0 is missing after 0.05 s", job.common.master}));
}

TEST(Rendezvous, AllRanksNameADifference) {
  const std::vector<std::pair<std::function<void(ControlOptions&)>, const char*>> cases = {
      {[](ControlOptions& odd) { odd.fingerprint["job"] = "99"; },
       R"(rank 2 differs from rank 0 in its job ("99" against "1234").)"},
      {[](ControlOptions& odd) { odd.fingerprint.erase("version"); },
       R"(its version (none against "1.0"))"},
      {[](ControlOptions& odd) { odd.rank = 1; }, "two processes were started as rank 1"},
      {[](ControlOptions& odd) { odd.world_size = 3; },
       "rank 2 was started in a world size of 3, but rank 0 in one of 4"}};
  for (const auto& odd : cases) {
    const Job job(4);
    std::latch refused(2);
    on_ranks({0, 1, 2, 3}, [&](int rank) {
      ControlOptions options = job.options(rank);
      if (rank == 2) odd.first(options);
      if (rank == 3) refused.wait();  // a latecomer hears it too
      EXPECT_TRUE(throws_with<InputError>([&] { join_job(options); }, {odd.second}));
      if (rank == 1 || rank == 2) refused.count_down();
    });
  }
}

TEST(Rendezvous, BadSettingsAreRefusedBeforeAnyWait) {
  const Job job(2);
  ControlOptions options = job.common;
  const auto join = [&] { join_job(options); };
  EXPECT_TRUE(throws_with<InputError>(join, {job.common.master, "The port is busy"}));
  options.master = Endpoint{"0.0.0.0", job.master().port}.text();
  options.token = "";
  EXPECT_TRUE(throws_with<InputError>(join, {"not on loopback", "SORTIE_TOKEN"}));
  options.rank = 2;
  EXPECT_TRUE(throws_with<InputError>(join, {"no rank 2 in a job of 2 ranks"}));
}

TEST(Access, StrangersGetNothingAndDoNotHoldUpTheJob) {
  const Job job(2);
  const auto connect = [&] { return Socket::connect(job.master(), deadline_after(kPatience)); };
  on_ranks({0, 1}, [&](int rank) {
    std::vector<Socket> silent;
    if (rank == 1) {
      const Socket junk = connect();
      junk.write(std::string(100, 'j'), deadline_after(kPatience));
      EXPECT_EQ(read_to_end(junk), "");

      ControlOptions other = job.options(1);
      other.token = "other";
      EXPECT_TRUE(throws_with<InputError>([&] { join_job(other); }, {"another secret"}));

      for (int i = 0; i < 140; ++i) silent.push_back(connect());
    }
    const auto control = job.join(rank);
    if (rank == 1) {
      EXPECT_EQ(read_to_end(silent.front()), "");
    }
    control->finish({});
  });
}

TEST(Access, ARunningJobShrugsOffBadFramesAndASecondRankOne) {
  Job job(2);
  job.common.heartbeat_timeout = 2 * kPatience;
  const auto controls = job.join_all({0, 1});
  const std::string oversized = "\x7f\xff\xff\xff";
  const std::string damaged("\0\0\0\1\xff", 5);
  for (const std::string& bytes : {oversized, damaged}) {
    const Socket socket = Socket::connect(job.master(), deadline_after(kPatience));
    greet(socket, job.common.token, deadline_after(kPatience));
    socket.write(bytes, deadline_after(kPatience));
    EXPECT_EQ(read_to_end(socket), "");
  }
  EXPECT_TRUE(throws_with<InputError>([&] { job.join(1); }, {"two processes"}));
  on_ranks({0, 1}, [&](int rank) { controls[rank]->finish({}); });
}

TEST(Access, ARankDoesNotJoinAMasterThatCannotProveTheSecret) {
  const Socket listener = listen_on_loopback();
  for (const std::string reply : {"HTTP/1.1 400", "sortie1!"}) {
    const Socket caller = Socket::connect(listener.local_endpoint(), deadline_after(kPatience));
    Socket master;
    ASSERT_TRUE(eventually([&] { return static_cast<bool>(master = listener.accept()); }));
    master.write(reply + std::string(64, 'x'), deadline_after(kPatience));
    EXPECT_TRUE(
        throws_with<InputError>([&] { greet(caller, "secret", deadline_after(kPatience)); },
                                {reply[0] == 'H' ? "not a Sortie rank" : "another secret"}));
  }
}

TEST(ControlStore, GetWaitsForAnyRankToSetTheKey) {
  const Job job(3);
  const auto value = [](int rank) { return std::string("\0\xff", 2) + std::to_string(rank); };
  on_ranks({0, 1, 2}, [&](int rank) {
    const auto control = job.join(rank);
    if (rank > 0) control->get(std::to_string(rank - 1));
    control->set(std::to_string(rank), value(rank));
    for (const int other : {2, 1, 0}) EXPECT_EQ(control->get(std::to_string(other)), value(other));
    control->finish({});
  });
}

TEST(ControlStore, TakeRemovesTheEntryAndLosesNoneByGivingUp) {
  const Job job(2);
  const auto controls = job.join_all({0, 1});
  EXPECT_EQ(controls[1]->take("key", 10ms), std::nullopt);
  controls[0]->set("key", "value");
  EXPECT_EQ(controls[1]->take("key", kPatience), "value");
  EXPECT_EQ(controls[0]->take("key", 50ms), std::nullopt);
}

TEST(ControlStore, GetEndsAtTheDeadlineOrAtAFailure) {
  EXPECT_TRUE(throws_with<RunError>([] { join_job({.rendezvous_timeout = 20ms})->get("key"); },
                                    {R"(no rank has published "key" after 0.02 s)"}));
  const Job job(2);
  on_ranks({0, 1}, [&](int rank) {
    const auto control = job.join(rank);
    if (rank == 1) return;
    EXPECT_TRUE(throws_with<PeerFailure>([&] { control->get("key"); }, {"rank 1 died"}));
  });
}

TEST(Failure, AllRanksNameTheFirstAndAreWoken) {
  for (const int first : {0, 2}) {
    Job job(3);
    std::atomic<int> wakes = 0;
    job.common.wake = [&] { ++wakes; };
    const auto controls = job.join_all({0, 1, 2});
    controls[first]->fail("bad row");
    const std::string text = "rank " + std::to_string(first) + " failed: bad row";
    EXPECT_TRUE(throws_with<PeerFailure>([&] { controls[1]->fail("broken pipe"); }, {text}));
    EXPECT_TRUE(throws_with<PeerFailure>([&] { controls[1]->finish({}); }, {text}));
    EXPECT_EQ(verdict_of(*controls[2 - first]), text);
    EXPECT_EQ(verdict_of(*controls[first]), "own: " + text);
    EXPECT_TRUE(eventually([&] { return wakes == 3; }));
  }
}

TEST(Failure, OfManyAtOnceExactlyOneIsTheFirst) {
  const Job job(4);
  const auto controls = job.join_all({0, 1, 2, 3});
  std::atomic<int> firsts = 0;
  std::vector<std::string> texts(4);
  on_ranks({0, 1, 2, 3}, [&](int rank) {
    try {
      controls[rank]->fail("cause");
      ++firsts;
      texts[rank] = "rank " + std::to_string(rank) + " failed: cause";
    } catch (const PeerFailure& failure) {
      texts[rank] = failure.what();
    }
  });
  EXPECT_EQ(firsts, 1);
  EXPECT_THAT(texts, testing::Each(texts[0]));
}

TEST(Failure, SurvivorsNameTheRankThatWasKilled) {
  for (const int victim : {0, 2}) {
    const Job job(3);
    Child child([&] {
      const auto control = job.join(victim);
      return verdict_of(*control).empty();
    });
    const auto controls = job.join_all({1, 2 - victim});
    child.signal(SIGKILL);
    const std::string text = "rank " + std::to_string(victim) + " died";
    EXPECT_EQ(verdict_of(*controls[1]), text);
    EXPECT_EQ(verdict_of(*controls[2 - victim]), text);
  }
}

TEST(Failure, ADeathOutranksTheComplaintThatOvertookIt) {
  // With rank 0 stopped, both pieces of news wait for it, and it reads the complaint first.
  const Job job(3);
  Child master([&] { return verdict_of(*job.join(0)) == "rank 2 died"; });
  std::vector<std::unique_ptr<Control>> controls(3);
  on_ranks({1, 2}, [&](int rank) {
    if (rank == 2) std::this_thread::sleep_for(100ms);
    controls[rank] = job.join(rank);
  });
  master.signal(SIGSTOP);
  ASSERT_TRUE(master.await_stop());
  controls[1]->fail("connection reset");  // returns although no verdict can come
  controls[2].reset();
  master.signal(SIGCONT);
  EXPECT_TRUE(master.await_success());
}

TEST(Failure, RankZeroNamesARankThatFreezesWhileTheResultsAreWritten) {
  Job job(2);
  job.common.heartbeat_timeout = kShortTimeout;
  Child child([&] {
    job.join(1)->finish({});
    return true;
  });
  const auto master = job.join(0);
  const auto freeze = [&] {
    child.signal(SIGSTOP);
    EXPECT_TRUE(child.await_stop());
  };
  EXPECT_TRUE(throws_with<PeerFailure>([&] { master->finish(freeze); }, {"rank 1 is frozen"}));
}

TEST(Failure, AFrozenRankIsNamedAndAgreesWhenItWakes) {
  for (const int victim : {0, 2}) {
    Job job(3);
    job.common.heartbeat_timeout = kShortTimeout;
    const std::string text =
        "rank " + std::to_string(victim) + " is frozen or cut off: nothing heard for 1 s";
    Child child([&] { return verdict_of(*job.join(victim)) == text; });
    auto controls = job.join_all({1, 2 - victim});
    child.signal(SIGSTOP);
    EXPECT_EQ(verdict_of(*controls[1]), text);
    EXPECT_EQ(verdict_of(*controls[2 - victim]), text);
    controls.clear();
    child.signal(SIGCONT);
    EXPECT_TRUE(child.await_success());
  }
}

TEST(Failure, AJobThatIsStoppedAndContinuedBlamesNobody) {
  Job job(3);
  job.common.heartbeat_timeout = kShortTimeout;
  job.common.stall_timeout = 2 * kShortTimeout;
  Child child([&] {
    const auto controls = job.join_all({0, 1, 2});
    for (const auto& control : controls) control->set_witness(&waiting);
    raise(SIGSTOP);
    std::this_thread::sleep_for(300ms);
    on_ranks({0, 1, 2}, [&](int rank) { controls[rank]->finish({}); });
    return !testing::Test::HasFailure();
  });
  ASSERT_TRUE(child.await_stop());
  std::this_thread::sleep_for(2 * kShortTimeout);
  child.signal(SIGCONT);
  EXPECT_TRUE(child.await_success());
}

TEST(Progress, AStallNamesTheRankThatTheOthersWaitFor) {
  Job job(3);
  job.common.stall_timeout = kShortTimeout;
  std::string report;
  job.common.on_report = [&](const std::string& text) { report = text; };
  const auto controls = job.join_all({0, 1, 2});
  controls[2]->set_awaiting_input(true);
  for (int rank = 0; rank < 3; ++rank) {
    controls[rank]->set_witness(rank == 1 ? &computing : &waiting);
  }
  std::this_thread::sleep_for(2 * kShortTimeout);
  EXPECT_NO_THROW(controls[0]->check());

  controls[2]->set_awaiting_input(false);
  for (const auto& control : controls) {
    EXPECT_THAT(verdict_of(*control), HasSubstr("progress for 1 s: rank 1 computes. If"));
  }
  EXPECT_THAT(report, HasSubstr("\n  rank 0 waits\n  rank 1 computes\n  rank 2 waits"));
}

TEST(Results, ArriveInEachRanksOrderBeforeTheConclusion) {
  constexpr int kEach = 24;
  const auto result = [](int rank, int i) {
    return static_cast<char>(rank) + std::string(i % 4 == 0 ? (3 << 20) + i : i, 'a' + i);
  };
  Job job(3);
  std::vector<int> handled(3);
  std::atomic<bool> concluded = false;
  job.common.on_result = [&](const std::string& got) {
    EXPECT_TRUE(got == result(got[0], handled.at(got[0])++));
  };
  on_ranks({0, 1, 2}, [&](int rank) {
    const auto control = job.join(rank);
    for (int i = 0; i < kEach; ++i) control->send_result(result(rank, i));
    control->finish([&] {
      EXPECT_THAT(handled, testing::Each(kEach));
      EXPECT_FALSE(concluded.exchange(true));
    });
    EXPECT_TRUE(concluded);
  });
}

TEST(Results, ASlowDiskHoldsSendersBackAndIsNeitherAFreezeNorAStall) {
  Job job(2);
  job.common.heartbeat_timeout = kShortTimeout;
  job.common.rendezvous_timeout = kShortTimeout;
  job.common.stall_timeout = kShortTimeout;
  std::vector<std::unique_ptr<Control>> controls;
  std::atomic<int> sent = 0;
  const auto write_slowly = [&] { std::this_thread::sleep_for(1.5 * kShortTimeout); };
  job.common.on_result = [&, first = true](const std::string&) mutable {
    if (!std::exchange(first, false)) return;
    write_slowly();
    EXPECT_EQ(sent, 2);
  };
  controls = job.join_all({0, 1});
  on_ranks({0, 1}, [&](int rank) {
    for (; rank == 1 && sent < 10; ++sent) controls[1]->send_result(std::string(1 << 20, 'x'));
    controls[rank]->finish(write_slowly);
  });
}

TEST(Results, AnErrorInWritingThemFailsTheJobOnAllRanks) {
  for (const bool at_the_end : {false, true}) {
    Job job(2);
    const auto write = [] { throw RunError("the disk is full"); };
    if (!at_the_end) job.common.on_result = [&](const std::string&) { write(); };
    on_ranks({0, 1}, [&](int rank) {
      const auto control = job.join(rank);
      if (rank == 1) control->send_result("rows");
      EXPECT_TRUE(throws_with<RunError>([&] { control->finish(write); }, {"the disk is full"}));
      EXPECT_EQ(verdict_of(*control),
                std::string(rank == 0 ? "own: " : "") + "rank 0 failed: the disk is full");
    });
  }
}

TEST(OneRank, NeedsNoMasterForAnything) {
  std::string written;
  const auto control = join_job({.on_result = [&](const std::string& got) { written += got; }});
  control->set("key", "value");
  EXPECT_EQ(control->get("key"), "value");
  EXPECT_EQ(control->local_address(), "127.0.0.1");
  control->send_result("a");
  control->send_result("b");
  control->finish([&] { written += "."; });
  EXPECT_EQ(written, "ab.");

  const auto failing = join_job({});
  failing->fail("bad row");
  EXPECT_THAT(verdict_of(*failing), HasSubstr("own: rank 0 failed: bad row"));
}

}  // namespace
}  // namespace sortie
