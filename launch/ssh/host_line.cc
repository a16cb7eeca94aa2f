#include "launch/ssh/host_line.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "carrier/control/line.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

// Waits are counted in slices, so that a pause of this process uses up only one.
constexpr int kSlicesPerBeat = 10;
// The other end does not read while it writes a file to a slow disk.
constexpr milliseconds kPatienceWithAReader = 600s;
constexpr size_t kLargestFrame = size_t{256} << 20;
constexpr size_t kLongestLine = 4096;

// The launcher's end is a socket, and must not raise SIGPIPE. The agent's may be a pipe.
ssize_t write_some(int descriptor, std::string_view bytes) {
  const ssize_t count = ::send(descriptor, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return count < 0 && errno == ENOTSOCK ? ::write(descriptor, bytes.data(), bytes.size()) : count;
}

size_t bytes_moved(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw LineLost("was closed");
}

}  // namespace

HostLine::HostLine(int input, int output, milliseconds patience)
    : input_(input), output_(output), patience_(patience) {
  for (const int end : {input, output}) fcntl(end, F_SETFL, fcntl(end, F_GETFL) | O_NONBLOCK);
}

HostLine::~HostLine() {
  cut();
  if (heartbeats_.joinable()) heartbeats_.join();
}

std::string HostLine::read_line() {
  std::string line;
  while (!line.ends_with('\n') && line.size() < kLongestLine) line += read(1);
  line.pop_back();
  return line;
}

void HostLine::write(std::string_view bytes) {
  const std::scoped_lock lock(sending_);
  while (!bytes.empty()) {
    await(output_, POLLOUT, kPatienceWithAReader);
    bytes.remove_prefix(bytes_moved(write_some(output_, bytes)));
  }
}

void HostLine::keep_alive(milliseconds patience) {
  patience_ = patience;
  heartbeats_ = std::thread([this] {
    try {
      for (int slice = 0; !cut_; slice = (slice + 1) % kSlicesPerBeat) {
        if (slice == 0) send({});
        std::this_thread::sleep_for(kLinePoll);
      }
    } catch (const LineLost&) {
      return;  // the reader finds that out too, after the other end's last words
    }
  });
}

void HostLine::send(const wire::HostFrame& frame) {
  const uint32_t size = htonl(frame.ByteSizeLong());
  std::string bytes(reinterpret_cast<const char*>(&size), sizeof size);
  frame.AppendToString(&bytes);
  write(bytes);
}

wire::HostFrame HostLine::receive() {
  wire::HostFrame frame;
  while (frame.kind_case() == wire::HostFrame::KIND_NOT_SET) {
    uint32_t size = 0;
    std::memcpy(&size, read(sizeof size).data(), sizeof size);
    size = ntohl(size);
    if (size > kLargestFrame || !frame.ParseFromString(read(size))) {
      throw LineLost("carried something other than Sortie's messages");
    }
  }
  return frame;
}

void HostLine::await(int descriptor, short events, milliseconds patience) const {
  for (milliseconds left = patience; left > 0ms; left -= kLinePoll) {
    if (cut_) throw LineLost("was closed");
    pollfd watched{descriptor, events, 0};
    if (poll(&watched, 1, static_cast<int>(kLinePoll.count())) > 0) return;
  }
  throw LineLost("has been silent for " + format_seconds(patience));
}

std::string HostLine::read(size_t count) {
  std::string bytes(count, '\0');
  for (size_t done = 0; done < count;) {
    await(input_, POLLIN, patience_);
    done += bytes_moved(::read(input_, &bytes[done], count - done));
  }
  return bytes;
}

}  // namespace sortie
