#include "cli/launcher.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "carrier/control/control.h"
#include "carrier/control/socket.h"
#include "cli/rank_environment.h"
#include "cli/supervisor.h"
#include "proto/views.h"

namespace sortie {
namespace {

constexpr int kMostLocalRanks = 1024;

void set_variable(RankCommand& command, const std::string& name, const std::string& value) {
  std::erase_if(command.environment,
                [&](const std::string& entry) { return entry.starts_with(name + '='); });
  command.environment.push_back(name + '=' + value);
}

void hand_down(RankCommand& command, const std::string& variable, int descriptor) {
  set_variable(command, variable, std::to_string(descriptor));
  command.inherited.push_back(descriptor);
}

// What all ranks have in common.
RankCommand carrier_command(const std::string& job_path) {
  RankCommand command{.binary = std::filesystem::read_symlink("/proc/self/exe")};
  command.arguments = {command.binary, "carrier",
                       job_path.starts_with('-') ? "./" + job_path : job_path};
  for (char** entry = environ; *entry != nullptr; ++entry) command.environment.emplace_back(*entry);
  // Never an argument, which any user of the host can read.
  set_variable(command, kTokenVariable, fresh_token());
  return command;
}

std::chrono::duration<double> heartbeat_timeout(const Job& job) {
  if (!job.has_heartbeat_timeout()) return ControlOptions().heartbeat_timeout;
  return std::chrono::duration<double>(job.heartbeat_timeout());
}

}  // namespace

std::string fresh_token() {
  std::array<unsigned char, 32> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot draw the job's secret");
  }
  std::string token;
  for (const unsigned char byte : bytes) token += fmt::format("{:02x}", byte);
  return token;
}

void check_local_ranks(const PreparedJob& prepared) {
  const RankMesh mesh = mesh_of(prepared.plan);
  if (mesh.size() <= kMostLocalRanks) return;
  throw InputError(fmt::format(
      "the mesh {} has {} ranks, and one host starts at most {}. Use a smaller mesh, or start a "
      "`carrier` for each rank on several hosts.",
      to_string(mesh.degrees()), mesh.size(), kMostLocalRanks));
}

void launch(const PreparedJob& prepared, const std::string& job_path,
            const std::vector<std::string>& flags, SignalWatch& signals) {
  const int world_size = mesh_of(prepared.plan).size();
  Supervisor supervisor(signals, heartbeat_timeout(prepared.job));
  RankCommand common = carrier_command(job_path);
  hand_down(common, kLastWordsVariable, supervisor.last_words_pipe());

  // Listening before any rank starts: no other job can take the port, and no rank has to retry.
  Socket listener = world_size > 1 ? listen_on_loopback() : Socket();
  const std::string master = listener ? listener.local_endpoint().text() : "";

  for (int rank = 0; rank < world_size && !signals.interrupted(); ++rank) {
    RankCommand command = common;
    std::vector<std::string>& arguments = command.arguments;
    arguments.insert(arguments.end(), {"--rank", std::to_string(rank)});
    if (!master.empty()) arguments.insert(arguments.end(), {"--master", master});
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    if (listener) hand_down(command, kListenerVariable, listener.fd());
    supervisor.start(command);
    listener = Socket();  // rank 0 has it now
  }
  supervisor.wait();
  signals.throw_if_interrupted();
}

}  // namespace sortie
