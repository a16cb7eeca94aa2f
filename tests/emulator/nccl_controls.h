// What tests can set and see of the emulated NCCL.
//
// The seed picks among the behaviours that NCCL allows:
//   seed % 3   0: a send finishes without its receive; 1: only with it; 2: either, by a draw
//   seed % 2   0: with NCCL_LAUNCH_ORDER_IMPLICIT=1, a rank's operations run one at a time in the
//              order of their calls, across communicators
// A call on a non-blocking communicator reaches its stream after a drawn number of polls.
#pragma once

#include <cstdint>

namespace sortie::emulator {

// Each comes from the variable SORTIE_EMULATOR_NCCL_ and its name in capitals, if that is set.
// Operations count from 1 on each GPU, those that warm a ring included; 0 is never.
struct NcclFaults {
  int64_t gpu = -1;         // where the faults happen; -1 is on all
  int64_t async_error = 0;  // this operation never finishes, and fails its communicator
  int64_t call_error = 0;   // this operation's call returns an error
  int64_t silence = 0;      // from this operation on, peers hear nothing, and nobody is told
  // This send, counting only sends, changes places with the next one on its link. The emulator
  // numbers calls before it swaps them, and so reports this swap at any size. If the caller itself
  // swaps sends of one size, then as in NCCL only the data shows it.
  int64_t swap_sends = 0;
  int64_t hidden_peers = 0;  // if set, no rank may use another's GPU, as under Slurm's binding
  int64_t version = 0;       // to report in place of the header's
};

// Until the next reset().
void set_nccl_faults(const NcclFaults& faults);

// Since the last reset().
struct NcclCounters {
  int64_t operations = 0;
  int64_t sends = 0;
  int64_t handshakes = 0;  // first uses of a peer or an algorithm
  int64_t created = 0;     // communicators
  int64_t destroyed = 0;
  int64_t aborted = 0;
};
NcclCounters nccl_counters(int gpu);

}  // namespace sortie::emulator
