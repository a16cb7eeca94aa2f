#include "cli/last_words.h"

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

}  // namespace sortie
