#include "tests/emulator/thread_block.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

#include "tests/emulator/fiber.h"

namespace sortie::emulator {
namespace {

struct Thread {
  enum class State { kNew, kReady, kInWarpCall, kAtBarrier, kEnded };

  uint3 index{};
  int lane = 0;
  State state = State::kNew;
  std::unique_ptr<Fiber> fiber;  // while it is suspended
  int barrier_line = 0;
  WarpCall call = WarpCall::kSync;
  unsigned mask = 0;
  int source = 0;
  uint64_t value = 0;
  uint64_t result = 0;
};
using State = Thread::State;

uint3 unflatten(uint64_t flat, dim3 size) {
  return {static_cast<unsigned>(flat % size.x), static_cast<unsigned>(flat / size.x % size.y),
          static_cast<unsigned>(flat / size.x / size.y)};
}

std::string text(uint3 index) {
  return fmt::format("({}, {}, {})", index.x, index.y, index.z);
}

bool has_lane(unsigned mask, size_t lane) {
  return (mask >> lane & 1U) != 0;
}

// Lets the lanes that `first` waits for go on, if all that have not ended are in the same call.
bool complete_call(std::span<Thread> warp, const Thread& first) {
  unsigned present = 0;
  unsigned ballot = 0;
  for (const Thread& thread : warp) {
    if (!has_lane(first.mask, thread.lane) || thread.state == State::kEnded) continue;
    if (thread.state != State::kInWarpCall || thread.call != first.call ||
        thread.mask != first.mask) {
      return false;
    }
    present |= 1U << thread.lane;
    if (thread.value != 0) ballot |= 1U << thread.lane;
  }
  for (Thread& thread : warp) {
    if (!has_lane(present, thread.lane)) continue;
    thread.state = State::kReady;
    thread.result = thread.call == WarpCall::kBallot   ? ballot
                    : has_lane(present, thread.source) ? warp[thread.source].value
                                                       : ~uint64_t{0};
  }
  return true;
}

// Each warp runs as far as it can before the next, which is the order that a missing barrier is
// least likely to survive. A fiber whose thread ends takes on the next new one, so a kernel that
// never waits costs one switch per block.
class Grid {
 public:
  Grid(const std::string& name, dim3 block, const std::function<void()>& body)
      : name_(name), body_(body), threads_(size_t{block.x} * block.y * block.z) {
    for (size_t i = 0; i < threads_.size(); ++i) {
      threads_[i].index = unflatten(i, block);
      threads_[i].lane = static_cast<int>(i % kLanes);
    }
  }

  void run(dim3 grid) {
    const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
    for (uint64_t i = 0; i < blocks && !failed_; ++i) {
      blockIdx = unflatten(in_order(i, blocks), grid);
      run_block();
    }
  }

  Thread& current() { return *current_; }

  void wait(State state) {
    current_->state = state;
    fiber_->suspend();
  }

  // The fiber is dropped without unwinding, so no caller may hold a string.
  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<const Args&...> what, const Args&... arguments) {
    complain(fmt::format("thread {} {}", text(threadIdx), fmt::format(what, arguments...)));
    fiber_->suspend();
    std::abort();  // it is never resumed
  }

  static inline Grid* running = nullptr;

 private:
  // Kept from launch to launch, as a stack costs system calls.
  static std::vector<std::unique_ptr<Fiber>>& idle_fibers() {
    static auto& fibers = *new std::vector<std::unique_ptr<Fiber>>;
    return fibers;
  }

  static void serve(Fiber& self) {
    for (;; self.suspend()) running->run_new_threads();
  }

  uint64_t in_order(uint64_t position, uint64_t count) const {
    return backwards_ ? count - 1 - position : position;
  }

  void complain(const std::string& what) {
    report(fmt::format("kernel {}, block {}: {}.", name_, text(blockIdx), what));
    failed_ = true;
  }

  void run_block() {
    begun_ = ended_ = 0;
    for (Thread& thread : threads_) thread.state = State::kNew;
    const size_t warps = (threads_.size() + kLanes - 1) / kLanes;
    while (!over()) {
      for (size_t i = 0; i < warps && !over(); ++i) {
        const size_t first = in_order(i, warps) * kLanes;
        run_warp({&threads_[first], std::min<size_t>(kLanes, threads_.size() - first)});
      }
      if (!over()) pass_barrier();
    }
  }

  bool over() const { return failed_ || ended_ == threads_.size(); }

  void run_warp(std::span<Thread> warp) {
    for (bool again = true; again;) {
      for (size_t i = 0; i < warp.size() && !failed_; ++i) {
        Thread& thread = warp[in_order(i, warp.size())];
        if (thread.state == State::kNew || thread.state == State::kReady) resume(thread);
      }
      if (over()) return;
      again = false;
      for (const Thread& thread : warp) {
        if (thread.state == State::kInWarpCall) again |= complete_call(warp, thread);
      }
    }
  }

  void resume(Thread& thread) {
    std::vector<std::unique_ptr<Fiber>>& idle = idle_fibers();
    if (thread.state == State::kReady) {
      fiber_ = std::move(thread.fiber);
      enter(thread);
    } else if (idle.empty()) {
      fiber_ = std::make_unique<Fiber>(serve);
    } else {
      fiber_ = std::move(idle.back());
      idle.pop_back();
    }
    fiber_->resume();
    if (current_->state == State::kEnded) {
      idle.push_back(std::move(fiber_));
    } else {
      current_->fiber = std::move(fiber_);
    }
  }

  void enter(Thread& thread) {
    current_ = &thread;
    threadIdx = thread.index;
  }

  void run_new_threads() {
    while (begun_ < threads_.size()) {
      enter(threads_[in_order(begun_++, threads_.size())]);
      body_();
      current_->state = State::kEnded;
      ++ended_;
    }
  }

  // As since Volta, a barrier does not wait for threads that have ended.
  void pass_barrier() {
    const Thread* first = nullptr;
    for (Thread& thread : threads_) {
      if (thread.state == State::kEnded) continue;
      if (thread.state == State::kInWarpCall) {
        return complain(
            fmt::format("divergent warp call: thread {} waits for lanes of mask {:#x} in vain",
                        text(thread.index), thread.mask));
      }
      if (first == nullptr) first = &thread;
      if (thread.barrier_line != first->barrier_line) {
        return complain(fmt::format(
            "divergent barrier: thread {} waits on line {}, and thread {} on line {}",
            text(first->index), first->barrier_line, text(thread.index), thread.barrier_line));
      }
      thread.state = State::kReady;
    }
  }

  const std::string& name_;
  const std::function<void()>& body_;
  const bool backwards_ = draw(2) == 1;
  std::vector<Thread> threads_;
  size_t begun_ = 0;
  size_t ended_ = 0;
  bool failed_ = false;
  Thread* current_ = nullptr;
  std::unique_ptr<Fiber> fiber_;  // the one that is running
};

}  // namespace

void run_grid(const std::string& name, dim3 grid, dim3 block, const std::function<void()>& thread) {
  gridDim = grid;
  blockDim = block;
  Grid launch(name, block, thread);
  Grid::running = &launch;
  launch.run(grid);
  Grid::running = nullptr;
}

int lane() {
  return Grid::running->current().lane;
}

void sync_block(int line) {
  Grid::running->current().barrier_line = line;
  Grid::running->wait(State::kAtBarrier);
}

uint64_t meet_warp(WarpCall call, unsigned mask, uint64_t value, int source) {
  Thread& thread = Grid::running->current();
  if (!has_lane(mask, thread.lane)) Grid::running->fail("is not in the mask of its warp call");
  thread.call = call;
  thread.mask = mask;
  thread.value = value;
  thread.source = source;
  Grid::running->wait(State::kInWarpCall);
  return thread.result;
}

void fail_bounds(int64_t first, int64_t count, int64_t size) {
  Grid::running->fail("is out of bounds: it uses {} from index {} of {}", count, first, size);
}

void fail_alignment(size_t alignment) {
  Grid::running->fail("makes a misaligned access of {} bytes", alignment);
}

}  // namespace sortie::emulator
