// TCP sockets that never block, never raise SIGPIPE and are closed by exec.
#pragma once

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sortie {

using Deadline = std::chrono::steady_clock::time_point;

inline Deadline deadline_after(std::chrono::milliseconds wait) {
  return std::chrono::steady_clock::now() + wait;
}

struct Endpoint {
  std::string host;  // a name or a numeric address, without brackets
  uint16_t port = 0;

  // From HOST:PORT or [IPV6]:PORT. Throws InputError.
  static Endpoint parse(std::string_view text);
  std::string text() const;

  // The numeric forms, IPv4 first; at least one. Throws InputError.
  std::vector<Endpoint> resolve() const;
  // False for a name: resolve it first.
  bool is_loopback() const;

  bool operator==(const Endpoint&) const = default;
};

class Socket {
 public:
  Socket() = default;
  // Takes over `fd`, and gives it the properties above.
  explicit Socket(int fd);
  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  // Port 0 takes a free port. Throws InputError if the port is busy or the host is another.
  static Socket listen(const Endpoint& endpoint);
  // One attempt, to a numeric endpoint. Throws RunError with the system's reason alone.
  static Socket connect(const Endpoint& endpoint, Deadline deadline);
  // The next waiting connection, or an empty socket with the reason in errno.
  Socket accept() const;

  explicit operator bool() const { return fd_ >= 0; }
  int fd() const { return fd_; }
  int release();
  Socket duplicate() const;
  Endpoint local_endpoint() const;

  // How many bytes moved, which is 0 when none can now. Nothing once the connection is closed.
  std::optional<size_t> read_some(std::span<char> buffer) const;
  std::optional<size_t> write_some(std::string_view bytes) const;

  // Throw RunError if the connection closes or the deadline passes.
  std::string read(size_t count, Deadline deadline) const;
  void write(std::string_view bytes, Deadline deadline) const;

  // Ends the connection for all duplicates too.
  void shut_down() const;

 private:
  int fd_ = -1;
};

// Listens on a free port of 127.0.0.1; `local_endpoint().text()` is then a master address. A child
// process inherits `fd()` only through dup2() or posix_spawn_file_actions_adddup2().
Socket listen_on_loopback();

// One round of waiting for any of several descriptors.
class Poller {
 public:
  void watch(int fd, bool for_writing_too = false);
  // May return early, after a signal.
  void wait(std::chrono::milliseconds timeout);
  bool ready(int fd) const;

 private:
  std::vector<pollfd> watched_;
  std::vector<int> ready_;  // sorted
};

// Ends a Poller's wait from another thread.
class Interrupt {
 public:
  Interrupt();
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;
  ~Interrupt();

  int fd() const { return fd_; }
  void raise() const;
  void clear() const;

 private:
  int fd_;
};

}  // namespace sortie
