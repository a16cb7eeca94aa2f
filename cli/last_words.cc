#include "cli/last_words.h"

#include <fmt/core.h>
#include <unistd.h>

#include <climits>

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
  const std::string repeated = fmt::format("rank {} failed: ", rank);
  Ending ending{reason, std::string(cause)};
  if (reason == Reason::kFollowed) {
    ending.text = "the run failed: " + ending.text;
  } else if (reason != Reason::kStopped) {
    if (cause.starts_with(repeated)) cause.remove_prefix(repeated.size());
    ending.text = fmt::format("rank {} failed first, with exit status {}: {}", rank,
                              ending.exit_status(), cause);
  }
  ending.raise();
}

}  // namespace sortie
