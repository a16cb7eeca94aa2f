// The lock, the threads, the reports, and the ways in which the host waits.
#include "tests/emulator/machine.h"

#include <fmt/core.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/random.h"
#include "tests/emulator/fence.h"

namespace sortie::emulator {
namespace {

constexpr size_t kMostReports = 50;
// A library's state can change with nothing moving, so blocked calls also look by themselves.
constexpr auto kLookAgain = std::chrono::milliseconds(2);

struct Shared {
  std::mutex mutex;
  std::condition_variable_any moved;
  uint64_t moves_announced = 0;
  std::vector<Ticket> awaited;  // by the holder of the mutex
};

thread_local int lock_depth = 0;

// Never destroyed, as static objects may still free their memory at exit.
Shared& shared() {
  static Shared& state = *new Shared;
  return state;
}

void announce_moves() {
  if (std::exchange(shared().moves_announced, machine().moves) != machine().moves) {
    shared().moved.notify_all();
  }
}

void nap() {
  announce_moves();
  std::vector<Ticket> awaited = std::exchange(shared().awaited, {});
  shared().moved.wait_for(shared().mutex, kLookAgain);
  shared().awaited = std::move(awaited);
}

bool out_of_patience() {
  Machine& m = machine();
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(m.moves_seen, m.moves) != m.moves) m.moves_seen_at = now;
  return now - m.moves_seen_at > std::chrono::duration<double>(m.run.settings.patience);
}

void report_stall(const std::string& what) {
  machine().run.stall_reported = true;
  report(fmt::format("deadlock: nothing has moved for {:g} s in {}.\n{}",
                     machine().run.settings.patience, what, who_waits()));
}

}  // namespace

Machine& machine() {
  static Machine& state = *new Machine;
  return state;
}

HostThread& this_thread() {
  thread_local HostThread* thread = nullptr;
  thread_local uint64_t made_in = 0;
  Machine& m = machine();
  if (std::exchange(made_in, m.generation) != m.generation) thread = &m.run.threads.emplace_back();
  return *thread;
}

EmulatedGpu& gpu_at(int index) {
  return machine().gpus.try_emplace(index, EmulatedGpu{.index = index}).first->second;
}

Lock::Lock() {
  if (lock_depth++ > 0) return;
  shared().mutex.lock();
  set_fence_open(true);
}

Lock::~Lock() {  // NOLINT(bugprone-exception-escape): see the declaration
  if (lock_depth == 1) {
    for (const Ticket& work : std::exchange(shared().awaited, {})) {
      block_on(*work->gpu, "the call of " + *work->label, [&] { return finished(work); });
    }
    announce_moves();
    set_fence_open(false);
    shared().mutex.unlock();
  }
  --lock_depth;
}

void await_at_unlock(const Ticket& ticket) {
  shared().awaited.push_back(ticket);
}

Settings settings() {
  const Lock lock;
  return machine().run.settings;
}

void reset(const Settings& settings) {
  const Lock lock;
  drop_all_work();
  Machine& m = machine();
  m.run = {.settings = settings};
  ++m.generation;
  ++m.moves;
  for (auto& [index, gpu] : m.gpus) gpu = {.index = index};
  m.memory.forget_accesses();
  m.pinned.forget_all();
}

void report(const std::string& violation) {
  const Lock lock;
  std::vector<std::string>& reports = machine().run.reports;
  if (reports.size() < kMostReports && std::ranges::count(reports, violation) == 0) {
    reports.push_back(violation);
  }
}

std::vector<std::string> take_reports() {
  const Lock lock;
  while (advance_any()) {
  }
  return std::exchange(machine().run.reports, {});
}

Counters counters() {
  const Lock lock;
  return this_thread().counters;
}

void watch(std::function<void(const Operation&)> watcher) {
  const Lock lock;
  machine().run.watcher = std::move(watcher);
}

int current_device() {
  const Lock lock;
  return this_thread().device;
}

int device_of(cudaStream_t stream) {
  const Lock lock;
  const auto found = machine().live_streams.find(stream);
  return found == machine().live_streams.end() ? -1 : found->second->gpu->index;
}

int device_of_memory(const void* memory) {
  const Lock lock;
  const Allocation* const found = machine().memory.find(memory);
  return found == nullptr || found->pinned || found->freed ? -1 : found->device;
}

uint64_t draw(uint64_t bound) {
  const Lock lock;
  Run& run = machine().run;
  return random_bits(run.settings.seed, run.draws++) % bound;
}

uint64_t generation() {
  const Lock lock;
  return machine().generation;
}

void learn(const Clock& clock) {
  Clock& known = this_thread().known;
  known.include(clock);
  machine().pinned.release(known);
}

void progress() {
  const Lock lock;
  // From nothing to a long burst, so that the device is sometimes far behind and sometimes idle.
  for (uint64_t budget = (uint64_t{1} << draw(9)) - 1; budget > 0; --budget) {
    if (advance_any()) continue;
    if (!machine().busy.empty() && !machine().run.stall_reported && out_of_patience()) {
      report_stall("a poll");
    }
    return;
  }
}

bool block_until(const std::string& what, const std::function<bool()>& done) {
  const Lock lock;
  Machine& m = machine();
  ++m.moves;  // the caller may be the last that others were waiting for
  const auto entry = m.blocked_calls.insert(
      m.blocked_calls.end(),
      fmt::format("a thread of GPU {} is blocked in {}", this_thread().device, what));
  bool in_time = true;
  while (in_time && !done()) {
    if (advance_any()) continue;
    in_time = !out_of_patience();
    if (in_time) nap();
  }
  if (!in_time) report_stall(what);
  m.blocked_calls.erase(entry);
  return in_time;
}

cudaError_t block_on(EmulatedGpu& gpu, const std::string& what, const std::function<bool()>& done) {
  const auto over = [&] { return gpu.error != cudaSuccess || done(); };
  if (!over() && !block_until(what, over)) gpu.error = cudaErrorLaunchTimeout;
  return gpu.error;
}

}  // namespace sortie::emulator
