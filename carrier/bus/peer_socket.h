#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <span>
#include <string>

#include <memory>
#include <vector>
#include "carrier/control/socket.h"
#include "runtime/comm/ring.h"

namespace sortie {

inline constexpr std::chrono::seconds kConnectTimeout{60};
// How soon a wait notices that the job has failed.
inline constexpr std::chrono::milliseconds kSlice{50};

// A TCP connection to another member of a ring, whose ends have proved that they know the job's
// secret and mean this ring.
class PeerSocket {
 public:
  // Blocks until both ends have called, with a deadline. Throws RunError.
  PeerSocket(const RingSpec& spec, int member, const RingContext& context,
             const std::string& secret);

  size_t member() const { return member_; }
  int fd() const { return socket_.fd(); }

  // These go on from byte `moved` as far as they can without blocking, and return whether they
  // have reached the end. They throw RunError if the connection is lost.
  bool send(std::span<const std::byte> head, std::span<const std::byte> body, size_t& moved) const;
  bool receive(std::span<std::byte> data, size_t& moved) const;

  // Wakes a thread that waits for the socket. What has been sent still arrives.
  void shut_down() const { socket_.shut_down(); }

 private:
  bool count(ssize_t result, size_t& moved) const;

  Socket socket_;
  size_t member_;
  int rank_;
};

// The two kinds of ring on such connections. A group has one to each other member, in their order.
std::unique_ptr<Ring> make_socket_link(const RingSpec& spec, Doorbell& doorbell, PeerSocket peer);
std::unique_ptr<Ring> make_socket_group(const RingSpec& spec, Doorbell& doorbell,
                                        std::vector<PeerSocket> peers);

}  // namespace sortie
