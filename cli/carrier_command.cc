#include "cli/carrier_command.h"

#include <cstdlib>
#include <optional>

#include "cli/run_command.h"
#include "drivers/run_rank.h"
#include "launch/rank_environment.h"
#include "launch/rank_signals.h"
#include "launch/say.h"
#include "launch/standard_output.h"
#include "proto/views.h"

namespace sortie {

void run_carrier_command(Invocation asked, const Operators& operators, Farewell& farewell,
                         const HostMemoryObserver& on_host_memory) {
  std::optional<StandardOutput> output;  // first, before any operator can print
  if (asked.to_stdout) output.emplace();
  const bool supervised = farewell.has_launcher();
  RankSignals signals(supervised);
  const int listener = take_descriptor(kListenerVariable);
  JobSource source = apply_flags(read_job(asked.job), asked.flags);
  if (!supervised) {
    refuse_flags_of_run(asked);
    fit_to_world(source, asked.rank);
  }
  const PreparedJob prepared = prepare_invocation(std::move(source), asked, operators);
  std::optional<StandardOutput> answers;  // NCCL logs to standard output
  if (prepared.job.has_generation() && !output) answers.emplace();
  const Cluster& cluster = prepared.job.cluster();
  const RankPlace place =
      supervised ? RankPlace{asked.rank.value_or(0), asked.master}
                 : locate_rank(asked.rank, asked.master, prepared.job, ranks_of(prepared.plan));
  if (!supervised && place.rank == 0 && cluster.max_restarts() > 0) {
    say("warning: cluster.max_restarts counts only under `run`, which did not start this rank.");
  }
  if (output && place.rank == 0 && !supervised) output->check();
  // The other ranks hear of it from rank 0. Under `run`, the launcher has decided.
  const auto fresh = !supervised && place.rank == 0 ? give_folder(asked, prepared) : nullptr;
  run_rank(prepared,
           {.options = {place.rank, place.master, asked.out, asked.overwrite, asked.resume,
                        output ? &output->stream() : nullptr},
            .listener = listener,
            .token = job_token(),
            .quiet = asked.quiet,
            .on_host_memory = on_host_memory,
            .answers = answers ? &answers->stream() : nullptr,
            .launch = place.launch,
            .same_files = supervised,
            .spans_hosts = place.spans_hosts.value_or(cluster.has_nic() && !job_token().empty()),
            .name_may_be_late = place.name_may_be_late,
            .requests = &signals.requests(),
            .abandon = [&](const std::exception_ptr& error) { std::_Exit(farewell.bid(error)); }},
           operators);
}

}  // namespace sortie
