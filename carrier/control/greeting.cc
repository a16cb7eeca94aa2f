#include "carrier/control/greeting.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>

#include <fmt/core.h>
#include "sortie/errors.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kCallerWord = "sortie1?";
constexpr std::string_view kGateWord = "sortie1!";
constexpr size_t kNonceBytes = 32;
constexpr size_t kProofBytes = 32;
constexpr size_t kOpeningBytes = kCallerWord.size() + kNonceBytes;

// Strangers must not use up the descriptors. In a crowd the oldest caller makes way, but only once
// a real rank would have been through; one that was too slow calls again.
constexpr size_t kMostCallers = 128;
constexpr auto kPatienceInACrowd = 250ms;
constexpr auto kPatience = 10s;

std::string make_nonce() {
  std::string nonce(kNonceBytes, '\0');
  if (getentropy(nonce.data(), nonce.size()) != 0) throw RunError("the system has no random bytes");
  return nonce;
}

std::string prove(const std::string& secret, const std::string& role, const std::string& nonces) {
  const std::string text = role + nonces;
  std::string proof(kProofBytes, '\0');
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(proof.data()), nullptr) == nullptr) {
    throw RunError("OpenSSL cannot compute HMAC-SHA256");
  }
  return proof;
}

bool same_proof(const std::string& a, const std::string& b) {
  return CRYPTO_memcmp(a.data(), b.data(), kProofBytes) == 0;
}

// A new connection's buffer has room for a whole greeting.
bool say(const Socket& socket, const std::string& bytes) {
  return socket.write_some(bytes) == bytes.size();
}

}  // namespace

std::string fresh_token() {
  std::string token;
  for (const char byte : make_nonce()) token += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  return token;
}

void greet(const Socket& socket, const std::string& secret, Deadline deadline) {
  std::string nonces = make_nonce();
  socket.write(std::string(kCallerWord) + nonces, deadline);
  if (socket.read(kGateWord.size(), deadline) != kGateWord) {
    throw InputError("what listens there is not a Sortie rank. Check the address and the port.");
  }
  nonces += socket.read(kNonceBytes, deadline);
  socket.write(prove(secret, "caller", nonces), deadline);
  if (!same_proof(socket.read(kProofBytes, deadline), prove(secret, "gate", nonces))) {
    throw InputError("it has another secret. Give all ranks of a job the same SORTIE_TOKEN.");
  }
}

Socket call_gate(const Endpoint& endpoint, const std::string& secret, Deadline deadline) {
  while (true) {
    Socket socket = Socket::connect(endpoint, deadline);
    try {
      greet(socket, secret, deadline);
      return socket;
    } catch (const RunError&) {
      if (std::chrono::steady_clock::now() >= deadline) throw;
    }
  }
}

Gate::Gate(Socket listener, std::string secret)
    : listener_(std::move(listener)), secret_(std::move(secret)) {}

void Gate::watch(Poller& poller) const {
  if (has_room()) poller.watch(listener_.fd());
  for (const Caller& caller : callers_) poller.watch(caller.socket.fd());
}

std::vector<Socket> Gate::admit(const Poller& poller) {
  const Deadline now = std::chrono::steady_clock::now();
  std::vector<Socket> admitted;
  for (Caller& caller : callers_) {
    const Outcome outcome = poller.ready(caller.socket.fd()) ? hear(caller) : Outcome::kPending;
    if (outcome == Outcome::kAdmitted) {
      admitted.push_back(std::exchange(caller.socket, {}));
    } else if (outcome == Outcome::kDropped || now > caller.arrived + kPatience) {
      caller.socket = {};
    }
  }
  std::erase_if(callers_, [](const Caller& caller) { return !caller.socket; });
  if (poller.ready(listener_.fd())) accept_callers();
  return admitted;
}

bool Gate::has_room() const {
  const Deadline now = std::chrono::steady_clock::now();
  if (now < paused_until_) return false;
  return callers_.size() < kMostCallers || now > callers_.front().arrived + kPatienceInACrowd;
}

void Gate::accept_callers() {
  while (has_room()) {
    Socket socket = listener_.accept();
    if (!socket) {
      // Out of descriptors, the listener stays ready, and watching it would spin.
      if (errno != EAGAIN && errno != ECONNABORTED) paused_until_ = deadline_after(100ms);
      return;
    }
    if (callers_.size() == kMostCallers) callers_.pop_front();
    callers_.push_back({std::move(socket), std::chrono::steady_clock::now()});
  }
}

Gate::Outcome Gate::hear(Caller& caller) const {
  const size_t expected = caller.nonces.empty() ? kOpeningBytes : kProofBytes;
  std::array<char, kOpeningBytes> buffer{};
  const auto count = caller.socket.read_some({buffer.data(), expected - caller.heard.size()});
  if (!count) return Outcome::kDropped;
  caller.heard.append(buffer.data(), *count);
  if (caller.heard.size() < expected) return Outcome::kPending;

  const std::string heard = std::exchange(caller.heard, {});
  if (caller.nonces.empty()) {
    if (!heard.starts_with(kCallerWord)) return Outcome::kDropped;
    const std::string nonce = make_nonce();
    caller.nonces = heard.substr(kCallerWord.size()) + nonce;
    return say(caller.socket, std::string(kGateWord) + nonce) ? Outcome::kPending
                                                              : Outcome::kDropped;
  }
  if (!same_proof(heard, prove(secret_, "caller", caller.nonces))) {
    say(caller.socket, std::string(kProofBytes, '\0'));
    return Outcome::kDropped;
  }
  return say(caller.socket, prove(secret_, "gate", caller.nonces)) ? Outcome::kAdmitted
                                                                   : Outcome::kDropped;
}

}  // namespace sortie
