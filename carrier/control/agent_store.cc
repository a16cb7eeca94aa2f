// The queries are those of torch/csrc/distributed/c10d/TCPStoreBackend.hpp: a byte for the type,
// and then texts, each after its size in eight bytes of the host's order.
#include "carrier/control/agent_store.h"

#include <charconv>
#include <cstring>
#include <initializer_list>
#include <string>
#include <string_view>

#include "sortie/errors.h"

namespace sortie {
namespace {

enum class Query : uint8_t { kValidate = 0, kSet = 1, kCompareAndSet = 2 };

constexpr uint32_t kValidationNumber = 0x3C85F7CE;
constexpr std::string_view kKey = "/sortie/port";
constexpr uint64_t kLongestPort = 5;

template <typename Value>
std::string bytes_of(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string query(Query type, std::initializer_list<std::string_view> texts) {
  std::string bytes = bytes_of(type);
  for (const std::string_view text : texts) bytes += bytes_of<uint64_t>(text.size()).append(text);
  return bytes;
}

}  // namespace

AgentStore::AgentStore(const Endpoint& agent, Deadline deadline)
    : socket_(Socket::connect(agent, deadline)) {
  socket_.write(bytes_of(Query::kValidate) + bytes_of(kValidationNumber), deadline);
}

void AgentStore::post_port(uint16_t port, Deadline deadline) const {
  socket_.write(query(Query::kSet, {kKey, std::to_string(port)}), deadline);
  if (posted_port(deadline) != port) throw RunError("another job has posted its own port");
}

uint16_t AgentStore::posted_port(Deadline deadline) const {
  // A plain get of a key that is not set would end the connection.
  socket_.write(query(Query::kCompareAndSet, {kKey, "", ""}), deadline);
  uint64_t size = 0;
  std::memcpy(&size, socket_.read(sizeof size, deadline).data(), sizeof size);
  if (size > kLongestPort) throw RunError("what listens there is not torchrun's store");
  const std::string text = socket_.read(size, deadline);
  uint16_t port = 0;
  std::from_chars(text.data(), text.data() + text.size(), port);
  return port;
}

void AgentStore::withdraw_port() const {
  socket_.write_some(query(Query::kSet, {kKey, ""}));
}

}  // namespace sortie
