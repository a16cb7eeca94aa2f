// Ranks for tests: threads, or processes where one must be killed or frozen.
#pragma once

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <thread>
#include <vector>

#include "carrier/control/socket.h"

namespace sortie {

// Only a broken test waits this long.
inline constexpr std::chrono::milliseconds kPatience = std::chrono::seconds(60);

// Runs `body` for each rank on a thread of its own.
inline void on_ranks(const std::vector<int>& ranks, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (const int rank : ranks) {
    threads.emplace_back([&body, rank] {
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
      }
    });
  }
}

inline bool eventually(const std::function<bool()>& condition) {
  const Deadline deadline = deadline_after(kPatience);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

// A forked process. Make it while the test has no other thread.
class Child {
 public:
  explicit Child(const std::function<bool()>& body) : pid_(fork()) {
    if (pid_ < 0) throw std::runtime_error("cannot fork");
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      _exit(body() ? 0 : 1);
    } catch (const std::exception& error) {
      fprintf(stderr, "the child threw: %s\n", error.what());
      _exit(1);
    }
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (pid_ == 0) return;
    signal(SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  void signal(int number) const {
    if (pid_ != 0) kill(pid_, number);
  }

  // Whether the child has stopped, as opposed to ended.
  bool await_stop() { return WIFSTOPPED(await(WUNTRACED)); }
  // Whether its body returned true.
  bool await_success() { return await(0) == 0; }

 private:
  int await(int options) {
    int status = 1;
    if (pid_ == 0 || !eventually([&] { return waitpid(pid_, &status, options | WNOHANG) != 0; })) {
      return 1;
    }
    if (!WIFSTOPPED(status)) pid_ = 0;
    return status;
  }

  pid_t pid_;
};

}  // namespace sortie
