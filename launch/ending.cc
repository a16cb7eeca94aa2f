#include "launch/ending.h"

#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "carrier/control/control.h"
#include "launch/exit_status.h"

namespace sortie {
namespace {

constexpr size_t kLongestText = size_t{64} << 10;
constexpr int kPatienceMs = 1000;

// The text and the traceback follow.
struct EndingHeader {
  Ending::Reason reason{};
  int rank = 0;
  size_t text_size = 0;
};

}  // namespace

Ending Ending::of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const InputError& refusal) {
    return {Reason::kBadInput, refusal.what()};
  } catch (const PeerFailure& failure) {
    return {Reason::kFollowed, failure.what()};
  } catch (const Stopped& stop) {
    return {Reason::kStopped, stop.what()};
  } catch (const RankFailure& failure) {
    return {Reason::kFailed, failure.what(), failure.rank};
  } catch (const std::bad_alloc&) {
    return {Reason::kFailed, "out of memory."};
  } catch (const std::exception& failure) {
    return {Reason::kFailed, failure.what()};
  }
}

void Ending::raise() const {
  if (reason == Reason::kBadInput) throw InputError(text);
  if (reason == Reason::kFollowed) throw PeerFailure(text);
  if (reason == Reason::kStopped) throw Stopped(text);
  if (rank >= 0) throw RankFailure(rank, text);
  throw RunError(text);
}

void Ending::raise_verdict() const {
  if (reason == Reason::kStopped) raise();
  if (reason == Reason::kFollowed) throw PeerFailure("the run failed: " + text);
  std::string cause = text;
  const std::string repeated = fmt::format("rank {} failed: ", rank);
  if (cause.starts_with(repeated)) cause.erase(0, repeated.size());
  cause = fmt::format("rank {} failed first, with exit status {}: {}", rank, exit_status(), cause);
  Ending{reason, cause, rank}.raise();
}

int Ending::exit_status() const {
  if (reason == Reason::kStopped) return kStopped;
  return reason == Reason::kBadInput ? kBadInput : kRunFailed;
}

std::string Ending::encode() const {
  const EndingHeader header{reason, rank, text.size()};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) +
         (text + traceback).substr(0, kLongestText);
}

std::optional<Ending> Ending::decode(std::string_view bytes) {
  EndingHeader header;
  if (bytes.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  bytes.remove_prefix(sizeof header);
  const size_t end = std::min(header.text_size, bytes.size());
  return Ending{header.reason, std::string(bytes.substr(0, end)), header.rank,
                std::string(bytes.substr(end))};
}

void Ending::send(int descriptor) const {
  const std::string bytes = encode();
  while (write(descriptor, bytes.data(), bytes.size()) < 0) {
    pollfd room{descriptor, POLLOUT, 0};
    if (errno != EAGAIN || poll(&room, 1, kPatienceMs) == 0) return;
  }
}

std::optional<Ending> Ending::receive(int descriptor) {
  std::string bytes(sizeof(EndingHeader) + kLongestText, '\0');
  bytes.resize(std::max<ssize_t>(read(descriptor, bytes.data(), bytes.size()), 0));
  return decode(bytes);
}

}  // namespace sortie
