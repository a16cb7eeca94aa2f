// How many threads a rank computes on, unless its job says.
#pragma once

#include <span>
#include <string>

#include "runtime/comm/store.h"

namespace sortie {

namespace wire {
class Cores;
}

// This process's cores, and the CPU quotas of its control groups. `root` is where /proc and /sys
// are.
wire::Cores survey_cores(const std::string& root = "/");

// The whole cores that each of these processes has at least, if they share evenly whatever they
// have in common. May be 0.
int cores_for_each(std::span<const wire::Cores> processes);

// The whole cores of this process, within its quotas; at least 1.
int usable_cores();

// For each of `ranks` that this process would start.
int default_threads(int ranks);

struct Threads {
  int own = 1;
  int most = 1;             // of any rank
  bool have_cores = false;  // each thread of each rank has one
};

// `stated` is the job's threads, or 0. All ranks must call it.
Threads agree_on_threads(Store& store, int rank, int ranks, int stated);

}  // namespace sortie
