#include "runtime/comm/host_ring.h"

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

#include "base/text.h"
#include "base/types.h"
#include "sortie/errors.h"

namespace sortie {

using Kind = Signature::Kind;

HostRing::HostRing(RingSpec spec, Doorbell& doorbell)
    : spec_(std::move(spec)), doorbell_(doorbell) {}

void HostRing::wait(const Event& compute) {
  if (!compute.done()) held_.push({.compute = compute});
}

Event HostRing::send(std::span<const std::byte> data) {
  require(spec_.link && me() == 0, "only member 0 of a link sends");
  return enqueue({{data.size(), Kind::kTransfer}, data.data(), nullptr});
}

Event HostRing::receive(std::span<std::byte> data) {
  require(spec_.link && me() == 1, "only member 1 of a link receives");
  return enqueue({{data.size(), Kind::kTransfer}, nullptr, data.data()});
}

Event HostRing::all_reduce(const void* input, void* output, size_t elements, DType dtype) {
  require(!spec_.link, "a link has no collectives");
  require(dtype == DType::kF32 || dtype == DType::kF64, "an all-reduce takes F32 or F64");
  const Kind kind = dtype == DType::kF64 ? Kind::kSumF64 : Kind::kSumF32;
  return enqueue({{elements * size_of(dtype), kind},
                  static_cast<const std::byte*>(input),
                  static_cast<std::byte*>(output)});
}

Event HostRing::all_gather(std::span<std::byte> data) {
  require(!spec_.link, "a link has no collectives");
  require(data.size() % members() == 0, "an all-gather takes one equal part per member");
  const size_t part = data.size() / members();
  return enqueue({{part, Kind::kGather}, data.data() + me() * part, data.data()});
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
  failure_ = fmt::format("ring {} failed: {}", quote(spec_.name), cause);
  failed_.store(true);
  doorbell_.ring();
}

void HostRing::check_same(const Signature& mine, const Signature& theirs, size_t member) const {
  if (mine == theirs) return;
  throw RunError(fmt::format("in operation {}, {}, but {}", finished_.load() + 1,
                             describe(mine, me()), describe(theirs, member)));
}

void HostRing::require(bool holds, const char* rule) const {
  if (!holds) throw std::logic_error(fmt::format("ring {}: {}", quote(spec_.name), rule));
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

std::string HostRing::describe(const Signature& signature, size_t member) const {
  const int rank = spec_.members[member];
  const std::string bytes = counted(static_cast<int64_t>(signature.bytes), "byte");
  if (signature.kind == Kind::kTransfer) {
    return fmt::format("rank {} {} {}", rank, member == 0 ? "sends" : "receives", bytes);
  }
  if (signature.kind == Kind::kGather) {
    return fmt::format("rank {} gathers parts of {}", rank, bytes);
  }
  return fmt::format("rank {} sums {} of {}", rank, bytes, name_of(signature.dtype()));
}

}  // namespace sortie
