#include "runtime/state/host_area.h"

#include "base/types.h"

namespace sortie {

size_t HostArea::room_for(size_t bytes) {
  constexpr int64_t kCacheLine = 64;
  return round_up(static_cast<int64_t>(bytes), kCacheLine);
}

void HostArea::reserve(size_t bytes) {
  if (device_.shares_host_memory() || bytes <= bytes_) return;
  staging_ = device_.allocate_staging(bytes);
  bytes_ = bytes;
}

// The event also covers the uploads of the work before, so the host may then write here again.
void HostArea::fetch(std::span<const Tensor> read, std::span<const Tensor> written) {
  if (!device_.shares_host_memory()) {
    copies_.assign(read.begin(), read.end());
    copies_.insert(copies_.end(), written.begin(), written.end());
    size_t used = 0;
    for (size_t i = 0; i < copies_.size(); ++i) {
      copies_[i].data = staging_.get() + used;
      used += room_for(copies_[i].bytes());
      if (i < read.size()) device_.download(copies_[i].data, read[i].data, read[i].bytes());
    }
  }
  arrived_ = device_.record();
}

void HostArea::store(std::span<const Tensor> written) {
  const std::span copies = std::span(copies_).last(written.size());
  for (size_t i = 0; i < written.size(); ++i) {
    device_.upload(written[i].data, copies[i].data, written[i].bytes());
  }
}

}  // namespace sortie
