// The only code that calls Gloo: its TCP transport, with the sharp edges covered.
#pragma once

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/comm/ring.h"

namespace gloo::transport {
class Context;
class Device;
class UnboundBuffer;
}  // namespace gloo::transport

namespace sortie {

// Gloo writes to sockets without MSG_NOSIGNAL. While this lives, the calling thread drops SIGPIPE,
// and any thread that it starts does so for good.
class NoSigpipe {
 public:
  NoSigpipe();
  NoSigpipe(const NoSigpipe&) = delete;
  NoSigpipe& operator=(const NoSigpipe&) = delete;
  ~NoSigpipe();

 private:
  sigset_t sigpipe_{};
  bool was_blocked_ = false;
};

// The connection to one other member of a ring. Messages pair up in order, and only with one of
// the same size. One thread may post them while another awaits them.
class GlooChannel {
 public:
  // Takes over the context's connected pair for `member`.
  GlooChannel(std::shared_ptr<gloo::transport::Context> context, int member, int rank);
  // Closes the connection. No posted memory is touched afterwards.
  ~GlooChannel();

  size_t member() const { return member_; }

  // These post and return; call them under a NoSigpipe. A lost connection shows when awaited.
  void send(std::span<const std::byte> data);
  void receive(std::span<std::byte> data);

  // Each blocks for the oldest such message not yet awaited. Throws RunError, naming the peer.
  void await_send();
  void await_receive();

  // From any thread: makes the current or next wait of each kind throw.
  void interrupt();

 private:
  template <typename Wait>
  void await(Wait wait);

  std::shared_ptr<gloo::transport::Context> context_;
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  int member_;
  int rank_;
  uint64_t sends_ = 0;
  uint64_t receives_ = 0;
  bool watched_ = false;
};

using GlooChannels = std::vector<std::unique_ptr<GlooChannel>>;

// An address to listen on, and the one thread that serves its sockets. Throws RunError.
class GlooDevice {
 public:
  explicit GlooDevice(const std::string& address);

  // One channel for each other member, in their order.
  GlooChannels connect(const RingSpec& spec, Store& store);

 private:
  std::shared_ptr<gloo::transport::Device> device_;
};

}  // namespace sortie
