#include "tests/emulator/pinned_watch.h"

#include <fmt/core.h>

#include <cstring>
#include <string_view>

#include "tests/emulator/memory.h"

namespace sortie::emulator {
namespace {

std::string_view text_of(Bytes range) {
  return {static_cast<const char*>(range.data), range.size};
}

size_t checksum(Bytes range) {
  return std::hash<std::string_view>()(text_of(range));
}

bool overlap(Bytes a, Bytes b) {
  const auto first = reinterpret_cast<uintptr_t>(a.data);
  const auto second = reinterpret_cast<uintptr_t>(b.data);
  return first < second + b.size && second < first + a.size;
}

}  // namespace

void PinnedWatch::lend(Bytes range, const Access& reader) {
  loans_.push_back({range, reader, checksum(range)});
}

void PinnedWatch::prepare(Bytes range) {
  settle([&](const Loan& loan) { return overlap(loan.range, range); }, false);
}

void PinnedWatch::withhold(Bytes range, const Access& writer) {
  forget(range);  // the change is not the host's, and the clocks judge it
  std::string written(text_of(range));
  std::memset(const_cast<void*>(range.data), kPoison, range.size);
  loans_.push_back({range, writer, checksum(range), std::move(written)});
}

void PinnedWatch::release(const Clock& known) {
  settle([&](const Loan& loan) { return known.covers(loan.access.end); }, true);
}

void PinnedWatch::forget(Bytes range) {
  std::erase_if(loans_, [&](const Loan& loan) { return overlap(loan.range, range); });
}

void PinnedWatch::forget_all() {
  loans_.clear();
}

bool PinnedWatch::verify(const Loan& loan) {
  if (checksum(loan.range) == loan.checksum) return true;
  report(fmt::format(
      "race: the host changed {} pinned bytes that {} {}, before it knew that to be over.",
      loan.range.size, *loan.access.operation, loan.access.writes ? "writes" : "reads"));
  return false;
}

void PinnedWatch::settle(const std::function<bool(const Loan&)>& chosen, bool readers_too) {
  std::vector<Bytes> delivered;
  std::erase_if(loans_, [&](const Loan& loan) {
    if (!chosen(loan)) return false;
    if (!loan.access.writes) {
      // A reader that was enqueued behind a writer took its checksum of the poison.
      const auto touches = [&](Bytes range) { return overlap(range, loan.range); };
      return std::ranges::any_of(delivered, touches) || !verify(loan) || readers_too;
    }
    verify(loan);
    std::memcpy(const_cast<void*>(loan.range.data), loan.withheld.data(), loan.range.size);
    delivered.push_back(loan.range);
    return true;
  });
  for (const Bytes range : delivered) forget(range);
}

}  // namespace sortie::emulator
