#include "carrier/host/cores.h"

#include <fmt/core.h>
#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "carrier/host/control_groups.h"
#include "runtime/comm/shared_memory.h"
#include "sortie/cores.pb.h"

namespace sortie {
namespace {

// OpenBLAS has buffers for only so many callers at once.
constexpr int kMostDefaultThreads = 64;
constexpr size_t kMostCores = 8192;  // that Linux can be built for
constexpr const char* kShareKey = "cores/share";

std::string cores_key(int rank) {
  return fmt::format("cores/{}", rank);
}

// A group without one says "max" in version 2, and -1 in version 1.
std::optional<double> quota_of(const std::filesystem::path& group) {
  double time = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> time >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> time;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? std::optional(time / period) : std::nullopt;
}

int threads_on(int cores) {
  return std::clamp(cores, 1, kMostDefaultThreads);
}

wire::CoreShare share_out(Store& store, int ranks) {
  std::vector<wire::Cores> all(ranks);
  for (int rank = 0; rank < ranks; ++rank) all[rank].ParseFromString(store.get(cores_key(rank)));
  wire::CoreShare share;
  share.set_cores(cores_for_each(all));
  for (const wire::Cores& rank : all) {
    const int threads = rank.threads() > 0 ? rank.threads() : threads_on(share.cores());
    share.set_threads(std::max(share.threads(), threads));
  }
  return share;
}

}  // namespace

wire::Cores survey_cores(const std::string& root) {
  wire::Cores survey;
  const std::string machine = SharedMemory::machine_identity();
  std::array<cpu_set_t, kMostCores / CPU_SETSIZE> allowed{};
  sched_getaffinity(0, sizeof allowed, allowed.data());
  for (size_t core = 0; core < kMostCores; ++core) {
    if (CPU_ISSET_S(core, sizeof allowed, allowed.data())) {
      (*survey.mutable_cores())[fmt::format("{} {}", machine, core)] = 1;
    }
  }
  for (const std::filesystem::path& group : control_groups("cpu", root)) {
    const std::optional<double> quota = quota_of(group);
    // Not its path, which is the same in every container.
    struct stat folder {};
    if (!quota || stat(group.c_str(), &folder) != 0) continue;
    (*survey.mutable_quotas())[fmt::format("{} {}:{}", machine, folder.st_dev, folder.st_ino)] =
        *quota;
  }
  return survey;
}

int cores_for_each(std::span<const wire::Cores> processes) {
  std::map<std::string, int> users;
  for (const wire::Cores& process : processes) {
    for (const auto& core : process.cores()) ++users[core.first];
    for (const auto& quota : process.quotas()) ++users[quota.first];
  }
  double fewest = kMostCores;
  for (const wire::Cores& process : processes) {
    double own = 0;
    for (const auto& core : process.cores()) own += core.second / users[core.first];
    for (const auto& quota : process.quotas())
      own = std::min(own, quota.second / users[quota.first]);
    fewest = std::min(fewest, own);
  }
  return static_cast<int>(fewest + 1e-6);  // six sixths may add up to just below 1
}

int usable_cores() {
  return std::max(1, cores_for_each(std::array{survey_cores()}));
}

int default_threads(int ranks) {
  return threads_on(usable_cores() / ranks);
}

Threads agree_on_threads(Store& store, int rank, int ranks, int stated) {
  wire::Cores own = survey_cores();
  own.set_threads(stated);
  store.set(cores_key(rank), own.SerializeAsString());
  if (rank == 0) store.set(kShareKey, share_out(store, ranks).SerializeAsString());
  wire::CoreShare share;
  share.ParseFromString(store.get(kShareKey));
  return {.own = stated > 0 ? stated : threads_on(share.cores()),
          .most = share.threads(),
          .have_cores = share.threads() <= share.cores()};
}

}  // namespace sortie
