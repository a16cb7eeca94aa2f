#include "carrier/control/channel.h"

#include <arpa/inet.h>

#include <array>
#include <cstring>
#include <utility>

namespace sortie {
namespace {

constexpr size_t kHeaderBytes = sizeof(uint32_t);
constexpr size_t kBytesPerRead = size_t{64} << 10;
constexpr int kReadsPerRound = 16;  // so that one busy rank does not hold up the others

}  // namespace

Channel::Channel(Socket socket, AwakeTime now) : socket_(std::move(socket)), last_heard_(now) {}

void Channel::send(const wire::ControlFrame& frame) {
  if (!is_open()) return;
  std::string& bytes = unsent_.emplace_back(kHeaderBytes, '\0');
  frame.AppendToString(&bytes);
  const uint32_t size = htonl(bytes.size() - kHeaderBytes);
  std::memcpy(bytes.data(), &size, kHeaderBytes);
  flush();
}

void Channel::watch(Poller& poller) const {
  if (is_open()) poller.watch(socket_.fd(), !unsent_.empty());
}

std::vector<wire::ControlFrame> Channel::exchange(const Poller& poller, AwakeTime now) {
  if (!is_open() || !poller.ready(socket_.fd())) return {};
  flush();
  const size_t before = received_.size();
  read();
  if (received_.size() > before) last_heard_ = now;
  return take_frames();
}

void Channel::flush() {
  while (!unsent_.empty()) {
    const auto count = socket_.write_some(std::string_view(unsent_.front()).substr(sent_of_first_));
    if (!count) {
      // Reading finds the connection closed too, but only after the other end's last words.
      unsent_.clear();
      sent_of_first_ = 0;
      return;
    }
    sent_of_first_ += *count;
    if (sent_of_first_ < unsent_.front().size()) return;
    unsent_.pop_front();
    sent_of_first_ = 0;
  }
}

void Channel::read() {
  std::array<char, kBytesPerRead> buffer;
  for (int i = 0; i < kReadsPerRound; ++i) {
    const auto count = socket_.read_some(buffer);
    if (!count) close();
    if (!count || *count == 0) return;
    received_.append(buffer.data(), *count);
  }
}

std::vector<wire::ControlFrame> Channel::take_frames() {
  std::vector<wire::ControlFrame> frames;
  std::string_view rest = received_;
  while (rest.size() >= kHeaderBytes) {
    uint32_t size = 0;
    std::memcpy(&size, rest.data(), kHeaderBytes);
    size = ntohl(size);
    if (size <= kLargestFrame && rest.size() < kHeaderBytes + size) break;
    wire::ControlFrame frame;
    if (size > kLargestFrame || !frame.ParseFromArray(rest.data() + kHeaderBytes, size)) {
      close();
      break;
    }
    frames.push_back(std::move(frame));
    rest.remove_prefix(kHeaderBytes + size);
  }
  received_.erase(0, received_.size() - rest.size());
  return frames;
}

}  // namespace sortie
