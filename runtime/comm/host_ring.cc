#include "runtime/comm/host_ring.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {

HostRing::HostRing(RingSpec spec, Doorbell& doorbell)
    : CheckedRing(std::move(spec)), doorbell_(doorbell) {}

void HostRing::wait(const Event& compute) {
  if (!compute.done()) held_.push({.compute = compute});
}

bool HostRing::poll() {
  if (reported_ == enqueued_) return false;
  bool moved = release_held();
  moved |= advance();
  if (failed()) throw RunError(failure_);
  const uint64_t finished = finished_.load();
  return std::exchange(reported_, finished) != finished || moved;
}

void HostRing::fail(const std::string& cause) {
  failure_ = fmt::format("ring {} failed: {}", quote(spec().name), cause);
  failed_.store(true);
  doorbell_.ring();
}

void HostRing::check_same(const Signature& mine, const Signature& theirs, size_t member) const {
  if (mine == theirs) return;
  throw RunError(fmt::format("in operation {}, {}, but {}", finished_.load() + 1,
                             describe(mine, me()), describe(theirs, member)));
}

Event HostRing::enqueue(const RingOperation& operation) {
  release_held();
  if (held_.empty()) {
    start(operation);
  } else {
    held_.push({.operation = operation});
  }
  return {this, ++enqueued_};
}

bool HostRing::release_held() {
  bool started = false;
  for (; !held_.empty() && held_.front().compute.done(); held_.pop()) {
    if (held_.front().compute.stream != nullptr) continue;
    start(held_.front().operation);
    started = true;
  }
  return started;
}

}  // namespace sortie
