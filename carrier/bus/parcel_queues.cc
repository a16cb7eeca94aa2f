#include "carrier/bus/parcel_queues.h"

#include <algorithm>
#include <utility>

namespace sortie {
namespace {

// The peer copies one piece out while the next goes in.
constexpr size_t kPieceBytes = 128 << 10;

}  // namespace

void ParcelQueues::send(Parcel parcel) {
  leaving_.push_back(std::move(parcel));
  send_more();
}

bool ParcelQueues::send_more() {
  bool moved = false;
  while (!leaving_.empty() && writer_.has_room_or_ask(sizeof(size_t))) {
    const std::span bytes = leaving_.front().bytes();
    if (!written_) {
      const size_t size = bytes.size();
      writer_.write(std::as_bytes(std::span(&size, 1)));
      written_ = 0;
    }
    *written_ +=
        writer_.write(bytes.subspan(*written_, std::min(kPieceBytes, bytes.size() - *written_)));
    writer_.publish();
    peer_.ring();
    moved = true;
    if (*written_ < bytes.size()) continue;
    leaving_.pop_front();
    written_.reset();
  }
  return moved;
}

bool ParcelQueues::receive(const std::function<void(Parcel)>& receiver) {
  bool moved = false;
  while (reader_.has(arriving_ ? 1 : sizeof(size_t))) {
    if (!arriving_) {
      size_t size = 0;
      reader_.read(std::as_writable_bytes(std::span(&size, 1)));
      arriving_.emplace(pool_, size);
      read_ = 0;
    }
    read_ += reader_.read(arriving_->room().subspan(read_));
    if (reader_.release()) peer_.ring();
    moved = true;
    if (read_ < arriving_->bytes().size()) continue;
    Parcel whole = std::move(*arriving_);
    arriving_.reset();
    receiver(std::move(whole));
  }
  return moved;
}

}  // namespace sortie
