// Sums 16 MiB in place over two ranks of one host, and prints the median milliseconds.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <vector>

#include "runtime/comm/memory_store.h"
#include "runtime/comm/peer_doorbells.h"
#include "runtime/comm/ring.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;

constexpr size_t kBytes = size_t{16} << 20;
constexpr int kRepeats = 61;

double median_ms(Store& store, int rank) {
  Doorbell doorbell;
  store.set(doorbell_key(rank), doorbell.address());
  const auto library = make_shared_memory_library({store, doorbell, "127.0.0.1"});
  const auto ring =
      library->connect({.name = "sum", .members = {0, 1}, .index = rank, .bytes = kBytes});
  std::vector<float> data(kBytes / sizeof(float), 1);
  std::vector<double> times;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    const Event sum = ring->all_reduce(data.data(), data.data(), data.size(), DType::kF32);
    while (!sum.done()) {
      doorbell.wait([&] { return ring->poll(); }, 200us, 1s);
      if (std::chrono::steady_clock::now() - start > 60s) throw RunError("the peer is gone");
    }
    times.push_back((std::chrono::steady_clock::now() - start) / 1.0ms);
  }
  if (data.back() != static_cast<float>(1ULL << kRepeats)) throw RunError("the sum is wrong");
  std::ranges::sort(times);
  return times[kRepeats / 2];
}

}  // namespace
}  // namespace sortie

int main() try {
  sortie::MemoryStore store;
  auto other = std::async(std::launch::async, [&] { return sortie::median_ms(store, 1); });
  const double own = sortie::median_ms(store, 0);
  fmt::print("{}\n", std::max(own, other.get()));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
