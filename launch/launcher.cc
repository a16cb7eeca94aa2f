#include "launch/launcher.h"

#include <fmt/core.h>
#include <unistd.h>

#include "carrier/host/cores.h"
#include "carrier/session/carrier.h"
#include "launch/job_flags.h"
#include "launch/rank_environment.h"
#include "launch/rank_signals.h"
#include "launch/supervisor.h"
#include "proto/views.h"

namespace sortie {

void check_local_ranks(const PreparedJob& prepared) {
  const RankMesh mesh = mesh_of(prepared.plan);
  if (mesh.size() <= kMostLocalRanks) return;
  throw InputError(
      fmt::format("the mesh {} has {} ranks, and one host starts at most {}. Use a smaller mesh, "
                  "or several --hosts.",
                  to_string(mesh.degrees()), mesh.size(), kMostLocalRanks));
}

void supervise(LocalRanks ranks, SignalWatch& signals) {
  Supervisor supervisor(signals, ranks.heartbeat_timeout, ranks.first);
  const std::string& job = ranks.job_path;
  ChildCommand common =
      ChildCommand::of(ranks.program.empty() ? std::vector{own_program()} : ranks.program);
  common.arguments.insert(common.arguments.end(),
                          {"carrier", job.starts_with('-') ? "./" + job : job});
  // Never an argument, which any user of the host can read.
  common.set_variable(kTokenVariable, ranks.token);
  common.set_variable(kUpdaterVariable, ranks.updater);
  // Else the libraries of each rank's operators would take a thread for every core.
  if (!ranks.program.empty() && variable_text("OMP_NUM_THREADS").empty()) {
    common.set_variable("OMP_NUM_THREADS", std::to_string(default_threads(ranks.count)));
  }
  common.hand_down(kLastWordsVariable, supervisor.last_words_pipe());
  common.held_signals.assign(kRankSignals.begin(), kRankSignals.end());

  for (int rank = ranks.first; rank < ranks.first + ranks.count && !signals.interrupted(); ++rank) {
    ChildCommand command = common;
    std::vector<std::string>& arguments = command.arguments;
    arguments.insert(arguments.end(), {"--rank", std::to_string(rank)});
    if (!ranks.master.empty()) arguments.insert(arguments.end(), {"--master", ranks.master});
    arguments.insert(arguments.end(), ranks.flags.begin(), ranks.flags.end());
    if (ranks.listener) command.hand_down(kListenerVariable, ranks.listener.fd());
    supervisor.start(command);
    ranks.listener = Socket();  // rank 0 has it now
  }
  supervisor.wait();
  signals.throw_if_interrupted();
}

void launch(const PreparedJob& prepared, const std::string& job_path,
            const std::vector<std::string>& flags, SignalWatch& signals) {
  launch_program({}, prepared, job_path, flags, signals);
}

void launch_program(std::vector<std::string> program, const PreparedJob& prepared,
                    const std::string& job_path, const std::vector<std::string>& flags,
                    SignalWatch& signals) {
  LocalRanks ranks{.count = ranks_of(prepared.plan),
                   .job_path = job_path,
                   .flags = flags,
                   .token = fresh_token(),
                   .heartbeat_timeout = heartbeat_timeout(prepared.job),
                   .program = std::move(program),
                   .updater = prepared.job.updater()};
  if (ranks.count > 1) {
    // Listening before any rank starts: no other job can take the port, and no rank has to retry.
    ranks.listener = listen_on_loopback();
    ranks.master = ranks.listener.local_endpoint().text();
  }
  supervise(std::move(ranks), signals);
}

}  // namespace sortie
