#include "cli/last_words.h"

#include <fmt/core.h>
#include <unistd.h>

#include <climits>

#include "cli/exit_status.h"
#include "sortie/errors.h"

namespace sortie {

static_assert(sizeof(LastWords) <= PIPE_BUF, "all ranks share one pipe, so writes must be atomic");

LastWords::LastWords(int rank, Reason reason, std::string_view message)
    : rank(rank), reason(reason) {
  message.substr(0, message.find('\n')).copy(text.data(), text.size() - 1);
}

void LastWords::send(int pipe) const {
  [[maybe_unused]] const ssize_t written = write(pipe, this, sizeof *this);
}

std::optional<LastWords> LastWords::receive(int pipe) {
  LastWords words;
  if (read(pipe, &words, sizeof words) != sizeof words) return std::nullopt;
  words.text.back() = '\0';
  return words;
}

void LastWords::throw_verdict() const {
  std::string_view cause = text.data();
  if (reason == Reason::kFollowed) throw RunError(fmt::format("the run failed: {}", cause));
  const bool bad_input = reason == Reason::kBadInput;
  const std::string repeated = fmt::format("rank {} failed: ", rank);
  if (cause.starts_with(repeated)) cause.remove_prefix(repeated.size());
  const std::string line = fmt::format("rank {} failed first, with exit status {}: {}", rank,
                                       bad_input ? kBadInput : kRunFailed, cause);
  if (bad_input) throw InputError(line);
  throw RunError(line);
}

}  // namespace sortie
