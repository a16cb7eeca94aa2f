#include "carrier/control/master.h"

#include <fmt/core.h>

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "base/text.h"
#include "carrier/control/greeting.h"
#include "carrier/control/line.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;

// These leave time for the master's other addresses, and for its next one.
constexpr auto kLongestConnect = 3s;
constexpr auto kLongestGreeting = 10s;

bool has_passed(Deadline deadline) {
  return std::chrono::steady_clock::now() >= deadline;
}

void pause_unless_stopped(const ControlOptions& options, std::chrono::milliseconds pause) {
  if (options.requests != nullptr && options.requests->stop) throw Stopped(kStoppedEarly);
  std::this_thread::sleep_for(pause);
}

bool is_agent(const ControlOptions& options) {
  return options.master.starts_with(kAgentScheme);
}

Endpoint named_master(const ControlOptions& options) {
  return Endpoint::parse(options.master.substr(is_agent(options) ? kAgentScheme.size() : 0));
}

// Debian gives a host's own name the address 127.0.1.1, which no other host can reach.
bool only_seems_local(const ControlOptions& options, const std::vector<Endpoint>& endpoints) {
  const Endpoint master = named_master(options);
  return options.spans_hosts && !master.is_loopback() && master.host != "localhost" &&
         std::ranges::all_of(endpoints, &Endpoint::is_loopback);
}

void check_secret(const ControlOptions& options, const std::vector<Endpoint>& endpoints) {
  const bool local = std::ranges::all_of(endpoints, &Endpoint::is_loopback) &&
                     !only_seems_local(options, endpoints);
  if (local || !options.token.empty()) return;
  throw InputError(fmt::format(
      "the master {} is not on loopback, so the job needs a secret. Set SORTIE_TOKEN to the same "
      "long random text for all ranks.",
      printable(named_master(options).text())));
}

bool is_of_this_host(const Endpoint& endpoint) try {
  return static_cast<bool>(Socket::listen({endpoint.host, 0}));
} catch (const InputError&) {
  return false;
}

// A pod's name is unknown at first, or still stands for the pod that it replaces.
std::vector<Endpoint> await_own_name(const ControlOptions& options, Deadline deadline) {
  const Endpoint master = named_master(options);
  for (;; pause_unless_stopped(options, 250ms)) {
    const bool last_try = !options.name_may_be_late || has_passed(deadline);
    std::vector<Endpoint> endpoints;
    try {
      endpoints = master.resolve();
    } catch (const InputError&) {
      if (last_try) throw;
      continue;
    }
    check_secret(options, endpoints);
    if (last_try || endpoints[0] == master || std::ranges::any_of(endpoints, is_of_this_host)) {
      return endpoints;
    }
  }
}

AgentStore post_port(const ControlOptions& options, const std::vector<Endpoint>& agent,
                     uint16_t port, Deadline deadline) {
  std::string reason;
  for (const Endpoint& endpoint : agent) {
    try {
      AgentStore store(endpoint, std::min(deadline, deadline_after(kLongestConnect)));
      store.post_port(port, deadline);
      return store;
    } catch (const RunError& error) {
      reason = error.what();
    }
  }
  throw RunError(fmt::format(
      "rank 0 cannot post its port in torchrun's store at {} ({}). Leave MASTER_ADDR and "
      "MASTER_PORT as torchrun sets them, or give all ranks a free HOST:PORT in SORTIE_MASTER.",
      printable(named_master(options).text()), reason));
}

Socket call_master(const ControlOptions& options, Endpoint endpoint, Deadline deadline) {
  const auto within = [&](auto wait) { return std::min(deadline, deadline_after(wait)); };
  if (is_agent(options)) {
    const AgentStore store(endpoint, within(kLongestConnect));
    endpoint.port = store.posted_port(within(kLongestGreeting));
    if (endpoint.port == 0) throw RunError("it has posted no port");
  }
  Socket socket = Socket::connect(endpoint, within(kLongestConnect));
  try {
    greet(socket, options.token, within(kLongestGreeting));
  } catch (const InputError& error) {
    throw InputError(fmt::format("rank {} cannot join the master at {}: {}", options.rank,
                                 printable(options.master), error.what()));
  }
  return socket;
}

}  // namespace

MasterListener listen_as_master(const ControlOptions& options) {
  MasterListener listener{Socket(options.listener)};
  if (options.world_size == 1) return {};
  const Deadline deadline = deadline_after(options.rendezvous_timeout);
  const std::vector<Endpoint> endpoints = await_own_name(options, deadline);
  if (listener.socket) return listener;
  Endpoint binding = named_master(options);
  if (only_seems_local(options, endpoints)) binding.host = "0.0.0.0";
  if (is_agent(options)) binding.port = 0;
  listener.socket = Socket::listen(binding);
  if (is_agent(options)) {
    listener.store = post_port(options, endpoints, listener.socket.local_endpoint().port, deadline);
  }
  return listener;
}

// Rank 0 may start last, or start again on another host. So its name is looked up for each attempt,
// and only an answer that is wrong ends them early.
Socket reach_master(const ControlOptions& options, Deadline deadline) {
  const Endpoint master = named_master(options);
  bool was_known = false;
  std::string reason;
  for (auto pause = 2ms;; pause = std::min(2 * pause, 100ms)) {
    std::vector<Endpoint> endpoints;
    try {
      endpoints = master.resolve();
      was_known = true;
    } catch (const InputError&) {
      if (!was_known && (!options.name_may_be_late || has_passed(deadline))) throw;
      reason = "its name is no longer known";
    }
    if (!endpoints.empty()) check_secret(options, endpoints);
    for (const Endpoint& endpoint : endpoints) {
      try {
        return call_master(options, endpoint, deadline);
      } catch (const RunError& error) {
        reason = error.what();
      }
    }
    if (has_passed(deadline)) break;
    pause_unless_stopped(options, pause);
  }
  throw RunError(fmt::format(
      "rank 0 is missing after {}: rank {} cannot reach it at {} ({}). Check that it started, with "
      "the same master address.",
      format_seconds(options.rendezvous_timeout), options.rank, printable(options.master), reason));
}

}  // namespace sortie
