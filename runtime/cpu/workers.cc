#include "runtime/cpu/workers.h"

#include <fmt/core.h>

#include <chrono>
#include <system_error>
#include <utility>

#include "base/types.h"
#include "sortie/errors.h"

namespace sortie::cpu {
namespace {

// Bridges the gap between two kernels of a task, and costs about as much as being woken.
constexpr std::chrono::microseconds kSpin{50};

}  // namespace

// NOLINTNEXTLINE(bugprone-throw-keyword-missing): errors_ only holds exceptions.
Workers::Workers(int threads) : scratch_(threads), errors_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      others_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw RunError(
        fmt::format("cannot start {} threads: {}. Lower --threads", threads, error.what()));
  }
}

Workers::~Workers() {
  stop();
}

void Workers::reserve_scratch(int64_t floats) {
  const size_t lines = divide_up(floats, sizeof(CacheLine) / sizeof(float));
  for (std::vector<CacheLine>& scratch : scratch_) {
    if (scratch.size() < lines) scratch.resize(lines);
  }
}

void Workers::wake(std::condition_variable& sleepers, int count) {
  const std::lock_guard lock(mutex_);
  if (count >= std::ssize(others_)) return sleepers.notify_all();
  while (count-- > 0) sleepers.notify_one();
}

template <typename Ready>
void Workers::await(std::condition_variable& sleepers, Ready ready) {
  const auto bedtime = std::chrono::steady_clock::now() + kSpin;
  while (std::chrono::steady_clock::now() < bedtime) {
    if (ready()) return;
  }
  std::unique_lock lock(mutex_);
  sleepers.wait(lock, ready);
}

void Workers::run(const Job& job) {
  job_ = job;
  unfinished_ = job.parts;
  unclaimed_ = job.parts;
  wake(job_posted_, job.parts - 1);
  take_parts(0);
  await(job_finished_, [this] { return unfinished_ == 0; });

  std::exception_ptr first;
  for (std::exception_ptr& error : errors_) {
    if (!first) first = error;
    error = nullptr;
  }
  if (first) std::rethrow_exception(first);
}

// Any thread may take any part, so the caller never waits for one that has no core to wake on.
void Workers::take_parts(int thread) {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    const int index = job_.parts - left;
    try {
      job_.call(job_.body, {share(job_.items, job_.parts, index), scratch_of(thread)});
    } catch (...) {
      errors_[index] = std::current_exception();
    }
    if (--unfinished_ == 0 && thread != 0) wake(job_finished_, 1);
  }
}

void Workers::serve(int thread) {
  while (!stopping_) {
    await(job_posted_, [this] { return unclaimed_ > 0 || stopping_; });
    take_parts(thread);
  }
}

void Workers::stop() {
  stopping_ = true;
  wake(job_posted_, threads());
  for (std::thread& thread : others_) thread.join();
}

}  // namespace sortie::cpu
