#include "launch/last_words.h"

#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <string_view>
#include <utility>

namespace sortie {
namespace {

constexpr size_t kLongestText = size_t{64} << 10;
constexpr int kPatienceMs = 1000;

struct Piece {
  int rank = 0;
  Ending::Reason reason{};
  size_t text_size = 0;  // the traceback follows the text
  size_t offset = 0;
  size_t size = 0;
  std::array<char, 1000> text{};
};
static_assert(sizeof(Piece) <= PIPE_BUF, "all ranks share one pipe, so writes must be atomic");

bool send_piece(int pipe, const Piece& piece) {
  while (write(pipe, &piece, sizeof piece) < 0) {
    pollfd room{pipe, POLLOUT, 0};
    if (errno != EAGAIN || poll(&room, 1, kPatienceMs) == 0) return false;
  }
  return true;
}

}  // namespace

LastWords::LastWords(int rank, Ending ending, std::string traceback)
    : rank(rank),
      reason(ending.reason),
      text(std::move(ending.text)),
      traceback(std::move(traceback)) {
  if (!this->traceback.empty()) text = text.substr(0, text.find('\n'));
}

void LastWords::send(int pipe) const {
  const std::string kept = (text + traceback).substr(0, kLongestText);
  for (Piece piece{rank, reason, text.size()};; piece.offset += piece.size) {
    piece.size = kept.copy(piece.text.data(), piece.text.size(), piece.offset);
    if (!send_piece(pipe, piece) || piece.offset + piece.size == kept.size()) return;
  }
}

std::optional<LastWords> LastWordsReader::receive(int pipe) {
  Piece piece;
  if (read(pipe, &piece, sizeof piece) != sizeof piece) return std::nullopt;
  std::string& text = texts_[piece.rank];
  if (piece.offset == 0) text.clear();
  text += std::string_view(piece.text.data(), piece.text.size()).substr(0, piece.size);
  const size_t end = std::min(piece.text_size, text.size());
  return LastWords(piece.rank, {piece.reason, text.substr(0, end)}, text.substr(end));
}

void LastWords::throw_verdict() const {
  std::string_view cause = text;
  const std::string repeated = fmt::format("rank {} failed: ", rank);
  Ending ending{reason, std::string(cause)};
  if (reason == Reason::kFollowed) {
    ending.text = "the run failed: " + ending.text;
  } else if (reason != Reason::kStopped) {
    if (cause.starts_with(repeated)) cause.remove_prefix(repeated.size());
    ending.text = fmt::format("rank {} failed first, with exit status {}: {}", rank,
                              ending.exit_status(), cause);
    ending.rank = rank;
  }
  ending.raise();
}

}  // namespace sortie
