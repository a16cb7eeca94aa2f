#include "cli/rank_environment.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <cstdlib>

#include "base/text.h"
#include "cli/number.h"

namespace sortie {
namespace {

constexpr int kHighestPort = 65535;

std::string variable_text(const char* name) {
  const char* const text = std::getenv(name);
  return text != nullptr ? text : "";
}

std::optional<int> variable_number(const char* name) {
  const std::string text = variable_text(name);
  return text.empty() ? std::nullopt : std::optional(parse_number<int>(name, text));
}

int find_rank(std::optional<int> flag, int world_size) {
  const std::string has_ranks = "the job's mesh has " + counted(world_size, "rank");
  // With --rank, the variables are some outer launcher's.
  const std::optional<int> launched = flag ? std::nullopt : variable_number("WORLD_SIZE");
  if (launched && *launched != world_size) {
    throw InputError(fmt::format(
        "WORLD_SIZE is {}, but {}. Start that many, or change the mesh with --dp, --pp and --mp.",
        *launched, has_ranks));
  }
  const std::optional<int> rank = flag ? flag : variable_number("RANK");
  if (!rank && world_size > 1) {
    throw InputError(has_ranks + ", so a carrier needs --rank or RANK. `run` starts them all.");
  }
  if (rank && (*rank < 0 || *rank >= world_size)) {
    throw InputError(fmt::format("{}: there is no rank {}: {}, counted from 0.",
                                 flag ? "--rank" : "RANK", *rank, has_ranks));
  }
  return rank.value_or(0);
}

std::string master_from_variables() {
  const std::string host = variable_text("MASTER_ADDR");
  const std::optional<int> port = variable_number("MASTER_PORT");
  if (host.empty() || !port) {
    throw InputError(
        "a carrier needs rank 0's address: give --master HOST:PORT, or set MASTER_ADDR and "
        "MASTER_PORT.");
  }
  // torchrun's agent may hold MASTER_PORT for a store of its own.
  const int offset = variable_text("TORCHELASTIC_USE_AGENT_STORE") == "True" ? 1 : 0;
  if (*port < 1 || *port > kHighestPort - offset) {
    throw InputError(
        fmt::format("MASTER_PORT: must be from 1 to {}, not {}.", kHighestPort - offset, *port));
  }
  const bool bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return fmt::format("{}:{}", bare_ipv6 ? '[' + host + ']' : host, *port + offset);
}

}  // namespace

RankAddress locate_rank(std::optional<int> rank_flag, const std::string& master_flag,
                        int world_size) {
  RankAddress address{find_rank(rank_flag, world_size), master_flag};
  if (address.master.empty() && world_size > 1) address.master = master_from_variables();
  return address;
}

std::string job_token() {
  return variable_text(kTokenVariable);
}

int take_descriptor(const char* variable) {
  const std::optional<int> descriptor = variable_number(variable);
  if (!descriptor) return -1;
  if (fcntl(*descriptor, F_SETFD, FD_CLOEXEC) != 0) {
    throw InputError(fmt::format("{}: descriptor {} is not open. Unset it: it is for `run` to set.",
                                 variable, *descriptor));
  }
  unsetenv(variable);
  return *descriptor;
}

}  // namespace sortie
