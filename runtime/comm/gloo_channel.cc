#include "runtime/comm/gloo_channel.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <gloo/common/error.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <chrono>
#include <future>
#include <limits>
#include <utility>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

// Gloo gives a connection five times its context's timeout, so 60 s.
constexpr std::chrono::seconds kContextTimeout(12);
// A timeout would close the connection for good, and a rank may rightly wait for long. The carrier
// has the deadlines.
constexpr std::chrono::milliseconds kNever = std::chrono::hours(24 * 365);

constexpr uint64_t kUnmatchedTag = std::numeric_limits<uint64_t>::max();

// Gloo ends the process when a message is larger than its receive. Under these tags it cannot be.
uint64_t tag(uint64_t sequence, size_t bytes) {
  return sequence << 40 | bytes;
}

// Gloo's messages begin with a place in its sources.
std::string cause_of(const std::exception& error) {
  std::string_view text = error.what();
  const size_t end = text.find("] ");
  if (text.starts_with('[') && end != std::string_view::npos) text.remove_prefix(end + 2);
  return printable(text);
}

bool is_numeric(const std::string& address) {
  in6_addr parsed{};
  const std::string unscoped = address.substr(0, address.find('%'));
  return inet_pton(AF_INET, address.c_str(), &parsed) == 1 ||
         inet_pton(AF_INET6, unscoped.c_str(), &parsed) == 1;
}

std::string key(const RingSpec& spec, int member) {
  return fmt::format("gloo/{}/{}", spec.name, member);
}

// Listens once for each other member, and returns those addresses in a row. All are equally long.
std::string listen(gloo::transport::Context& context) {
  std::string addresses;
  for (int member = 0; member < context.size; ++member) {
    if (member == context.rank) continue;
    const std::vector<char> address = context.createPair(member)->address().bytes();
    addresses.append(address.begin(), address.end());
  }
  return addresses;
}

void connect_pair(gloo::transport::Context& context, int member, const std::string& addresses) {
  const size_t size = addresses.size() / (context.size - 1);
  const char* mine = addresses.data() + size * (context.rank - (member < context.rank ? 1 : 0));
  context.getPair(member)->connect({mine, mine + size});
}

// Gloo's thread spins while another holds a connection's lock. If on waking it took that very
// thread's core, it would spin for a whole time slice. So it inherits a policy that does not
// preempt.
std::shared_ptr<gloo::transport::Device> create_device(const std::string& address) {
  const auto create = [&] {
    const sched_param no_priority{};
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &no_priority);
    return gloo::transport::tcp::CreateDevice(address.c_str());
  };
  return std::async(std::launch::async, create).get();
}

}  // namespace

NoSigpipe::NoSigpipe() {
  sigemptyset(&sigpipe_);
  sigaddset(&sigpipe_, SIGPIPE);
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &sigpipe_, &before);
  was_blocked_ = sigismember(&before, SIGPIPE) == 1;
}

NoSigpipe::~NoSigpipe() {
  if (was_blocked_) return;
  const timespec no_wait{};
  sigtimedwait(&sigpipe_, nullptr, &no_wait);
  pthread_sigmask(SIG_UNBLOCK, &sigpipe_, nullptr);
}

// When a connection breaks, Gloo wakes the buffers of messages that have not begun, but not of one
// that is under way. So a channel has a single buffer, which spans the address space and always
// has a receive that never begins.
GlooChannel::GlooChannel(std::shared_ptr<gloo::transport::Context> context, int member, int rank)
    : context_(std::move(context)),
      buffer_(context_->createUnboundBuffer(nullptr, std::numeric_limits<size_t>::max())),
      member_(member),
      rank_(rank) {
  const NoSigpipe no_sigpipe;
  try {
    buffer_->recv(member_, kUnmatchedTag, 0, 0);
    watched_ = true;
  } catch (const gloo::IoException&) {
    // The peer has left already, which is an error only if it is needed.
  }
}

// Pair::close() would reset the connection, and drop what the peer has yet to read.
GlooChannel::~GlooChannel() {
  context_->getPair(member_).reset();
}

void GlooChannel::send(std::span<const std::byte> data) try {
  buffer_->send(member_, tag(sends_++, data.size()), reinterpret_cast<uintptr_t>(data.data()),
                data.size());
} catch (const gloo::IoException&) {
  // The buffer has been told too.
}

void GlooChannel::receive(std::span<std::byte> data) try {
  buffer_->recv(member_, tag(receives_++, data.size()), reinterpret_cast<uintptr_t>(data.data()),
                data.size());
} catch (const gloo::IoException&) {
  // The buffer has been told too.
}

template <typename Wait>
void GlooChannel::await(Wait wait) {
  std::string cause = "it left while connecting";
  // A wait that wakes to both its message and the peer's goodbye throws. The next finds the
  // message.
  for (int attempt = 0; watched_ && attempt < 2; ++attempt) {
    try {
      if (wait()) return;
      cause = "this rank is closing it";
      break;
    } catch (const gloo::Exception& error) {
      cause = cause_of(error);
    }
  }
  throw RunError(fmt::format("lost the connection to rank {} ({})", rank_, cause));
}

void GlooChannel::await_send() {
  await([this] { return buffer_->waitSend(kNever); });
}

void GlooChannel::await_receive() {
  await([this] { return buffer_->waitRecv(kNever); });
}

void GlooChannel::interrupt() {
  buffer_->abortWaitSend();
  buffer_->abortWaitRecv();
}

GlooDevice::GlooDevice(const std::string& address) {
  const NoSigpipe no_sigpipe;
  try {
    // Gloo would look a name up, and take an empty one for this host's public address.
    if (!is_numeric(address)) throw RunError("it is not a numeric IP address");
    device_ = create_device(address);
  } catch (const std::exception& error) {
    throw RunError(fmt::format("cannot listen on {} ({}). Give an address of this host.",
                               quote(address), cause_of(error)));
  }
}

GlooChannels GlooDevice::connect(const RingSpec& spec, Store& store) {
  std::string peer;
  try {
    const auto context = device_->createContext(spec.index, static_cast<int>(spec.members.size()));
    context->setTimeout(kContextTimeout);
    store.set(key(spec, spec.index), listen(*context));
    GlooChannels channels;
    for (int member = 0; member < context->size; ++member) {
      if (member == spec.index) continue;
      peer = fmt::format(" to rank {}", spec.members[member]);
      connect_pair(*context, member, store.get(key(spec, member)));
      channels.push_back(std::make_unique<GlooChannel>(context, member, spec.members[member]));
    }
    return channels;
  } catch (const std::exception& error) {
    throw RunError(
        fmt::format("cannot connect ring {}{}: {}", quote(spec.name), peer, cause_of(error)));
  }
}

}  // namespace sortie
