#include "carrier/links.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <set>

#include "proto/views.h"
#include "runtime/comm/peer_doorbells.h"
#include "runtime/comm/shared_memory.h"

namespace sortie {
namespace {

// Longer than waking a sleeping thread takes, and too short to matter if the wait is long.
constexpr std::chrono::microseconds kSpin{200};

std::string host_key(int rank) {
  return fmt::format("host/{}", rank);
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

std::set<int> message_peers(const plan::Plan& plan, int rank) {
  const InterceptorIds ids(plan);
  std::set<int> peers;
  for (const plan::Graph& graph : plan.graphs()) {
    for (const plan::Edge& edge : graph.edges()) {
      const int from = ids.rank_of(graph.nodes(edge.from()), rank);
      const int to = ids.rank_of(graph.nodes(edge.to()), rank);
      if (from != to && (from == rank || to == rank)) peers.insert(from == rank ? to : from);
    }
  }
  return peers;
}

}  // namespace

Links::Links(const PreparedJob& prepared, const CarrierSetup& setup, Control& control,
             Doorbell& doorbell)
    : prepared_(prepared),
      setup_(setup),
      control_(control),
      doorbell_(doorbell),
      neighbours_(mesh_of(prepared.plan).size()) {
  const int rank = setup.options.rank;
  const std::string host = SharedMemory::host_identity();
  control.set(doorbell_key(rank), doorbell.address());
  control.set(host_key(rank), host);
  for (int other = 0; other < std::ssize(neighbours_); ++other) {
    neighbours_[other] = other == rank || (prepared.job.transport() != "tcp" &&
                                           control.get(host_key(other)) == host);
  }
  for (const int peer : message_peers(prepared.plan, rank)) {
    (neighbours_[peer] ? local_peers_ : remote_peers_).push_back(peer);
  }
}

std::chrono::microseconds Links::spin() const {
  // The network's threads need cores too.
  const bool all_here =
      std::find(neighbours_.begin(), neighbours_.end(), false) == neighbours_.end();
  const auto threads = std::ssize(neighbours_) * std::max(1, prepared_.job.threads());
  return all_here && threads <= usable_cores() ? kSpin : std::chrono::microseconds(0);
}

std::vector<std::unique_ptr<Ring>> Links::connect_rings() {
  const int rank = setup_.options.rank;
  const RankMesh mesh = mesh_of(prepared_.plan);
  const RingContext context{control_, doorbell_, control_.local_address()};
  std::vector<std::unique_ptr<Ring>> rings;
  for (const plan::Ring& planned : prepared_.plan.rings()) {
    std::unique_ptr<Ring>& ring = rings.emplace_back();
    const std::vector<int> members = ring_members(planned, mesh, rank);
    if (members.empty()) continue;
    const bool local =
        std::ranges::all_of(members, [&](int other) -> bool { return neighbours_[other]; });
    std::unique_ptr<RingLibrary>& library = local ? shared_memory_ : gloo_;
    if (!library)
      library = local ? make_shared_memory_library(context) : make_gloo_library(context);
    ring = library->connect(
        {.name = fmt::format("{} at rank {}", planned.name(), members[0]),
         .members = members,
         .index = static_cast<int>(std::ranges::find(members, rank) - members.begin()),
         .link = planned.link(),
         .bytes = static_cast<size_t>(planned.bytes())});
    if (setup_.wrap_ring) ring = setup_.wrap_ring(std::move(ring));
  }
  return rings;
}

Links::Buses Links::connect_buses(ActorHost& host,
                                  const std::function<void(const Message&)>& receiver) {
  const auto options = [&](const std::vector<int>& peers) {
    return BusOptions{setup_.options.rank, peers, control_, doorbell_, receiver};
  };
  Buses buses;
  if (!local_peers_.empty()) buses.local = connect_shared_memory_bus(options(local_peers_));
  if (networked()) {
    buses.remote =
        connect_tcp_bus(options(remote_peers_), host, control_.local_address(), setup_.token);
  }
  return buses;
}

}  // namespace sortie
