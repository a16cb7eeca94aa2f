#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

namespace sortie {

// Both ends are closed on exec, and neither blocks.
class Pipe {
 public:
  // Of messages: each write is one read, however many processes write.
  enum Kind { kBytes, kMessages };

  explicit Pipe(Kind kind = kBytes) {
    constexpr int kType = SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK;
    if ((kind == kMessages ? socketpair(AF_UNIX, kType, 0, ends_.data())
                           : pipe2(ends_.data(), O_CLOEXEC | O_NONBLOCK)) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot open a pipe");
    }
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() {
    for (const int end : ends_) {
      if (end >= 0) close(end);
    }
  }

  int reader() const { return ends_[0]; }
  int writer() const { return ends_[1]; }
  void close_writer() { close(std::exchange(ends_[1], -1)); }

  // For a pipe that only wakes its reader.
  void wake() const { [[maybe_unused]] const ssize_t written = write(writer(), "", 1); }
  void drain() const {
    for (char byte = 0; read(reader(), &byte, 1) == 1;) {
    }
  }

 private:
  std::array<int, 2> ends_{};
};

}  // namespace sortie
