#include "runtime/exec/cond.h"

#include <fmt/core.h>

#include "base/text.h"
#include "proto/views.h"

namespace sortie {

Action cond_action(const ActionSite& site) {
  const auto make = site.graph.loop().decodes() ? decode_sequences : iterate_micro_batches;
  return [&rank = site.rank, policy = make(site)](ActionCall&) {
    return rank.host.run({}, {}, [&](auto /*none*/, auto /*none*/) { rank.unfinished = policy(); });
  };
}

// A loop gathers no totals, so this is where each of its rounds waits for the device. The cond
// needs this node's credit, and so never takes a result from a kernel that has faulted.
Action end_loop_action(const ActionSite& site) {
  return [&rank = site.rank, &buffers = site.buffers, &loop = site.graph.loop(),
          waiting = false](ActionCall&) mutable {
    if (!waiting) {
      if (!buffers.end_round()) return false;
      rank.device.collect_faults();
    }
    waiting = !rank.host.run({}, {}, [](auto /*none*/, auto /*none*/) {});
    try {
      if (!waiting) rank.device.throw_faults();
    } catch (const BadIndex& error) {
      throw RunError(
          fmt::format("step {}, loop {}: {}", rank.round.step, quote(loop.name()), error.what()));
    }
    return !waiting;
  };
}

Action keep_action(const ActionSite& site) {
  return [&device = site.rank.device, &shelf = site.rank.shelves[site.instruction.index()],
          firings = site.node.firings(), place = 0](ActionCall& call) mutable {
    const Tensor& tensor = call.inputs[0];
    device.download(shelf.resize(place, call.rows).data, tensor.data, tensor.bytes());
    place = (place + 1) % firings;
    return true;
  };
}

Action recall_action(const ActionSite& site) {
  return [&device = site.rank.device, &shelf = site.rank.shelves[site.instruction.index()],
          firings = site.node.firings(), place = 0](ActionCall& call) mutable {
    const Tensor tensor = shelf.at(place);
    device.upload(call.outputs[0].data, tensor.data, tensor.bytes());
    if (shelf.has_rows()) call.rows = tensor.shape[0];
    place = (place + 1) % firings;
    return true;
  };
}

}  // namespace sortie
