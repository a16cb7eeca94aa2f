#include "runtime/tables/parcel.h"

#include <algorithm>

#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr size_t kAlignment = sizeof(int64_t);
constexpr size_t kLeastBytes = 256;

size_t padded(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

[[noreturn]] void refuse() {
  throw RunError("a peer sent a damaged parcel");
}

}  // namespace

// The smallest that is large enough, but no small parcel keeps a large one's memory.
std::string ParcelPool::take(size_t bytes) {
  bytes = std::max(bytes, kLeastBytes);
  const auto fit = std::ranges::lower_bound(spare_, bytes, {}, &std::string::size);
  // With some slack, as the rows of a batch vary in number.
  if (fit == spare_.end() || fit->size() > 4 * bytes) return std::string(bytes + bytes / 4, '\0');
  std::string memory = std::move(*fit);
  spare_.erase(fit);
  return memory;
}

void ParcelPool::give_back(std::string memory) {
  const auto place = std::ranges::lower_bound(spare_, memory.size(), {}, &std::string::size);
  spare_.insert(place, std::move(memory));
}

Parcel::Parcel(ParcelPool& pool, const Header& header, size_t expected)
    : pool_(&pool), memory_(pool.take(expected)) {
  put(header);
}

Parcel::Parcel(ParcelPool& pool, size_t size)
    : pool_(&pool), memory_(pool.take(size)), size_(size) {
  if (size_ < sizeof(Header)) refuse();
}

Parcel::Parcel(std::string received) : memory_(std::move(received)), size_(memory_.size()) {
  if (size_ < sizeof(Header)) refuse();
}

Parcel::Parcel(Parcel&& other) noexcept
    : pool_(std::exchange(other.pool_, nullptr)),
      memory_(std::move(other.memory_)),
      size_(other.size_),
      read_(other.read_) {}

Parcel::~Parcel() {
  if (pool_ != nullptr) pool_->give_back(std::move(memory_));
}

Parcel::Header Parcel::header() const {
  Header header;
  std::memcpy(&header, memory_.data(), sizeof header);
  return header;
}

std::span<const float> Parcel::get_floats(int64_t count) {
  const std::span<const float> floats = get_array<float>();
  if (std::ssize(floats) != count) refuse();
  return floats;
}

char* Parcel::extend(size_t bytes) {
  const size_t start = std::exchange(size_, size_ + padded(bytes));
  if (size_ > memory_.size()) {
    std::string larger = pool_->take(size_);
    std::memcpy(larger.data(), memory_.data(), start);
    pool_->give_back(std::exchange(memory_, std::move(larger)));
  }
  return memory_.data() + start;
}

const char* Parcel::advance(size_t count, size_t each) {
  if (read_ > size_ || count > (size_ - read_) / each) refuse();
  return memory_.data() + std::exchange(read_, read_ + padded(count * each));
}

}  // namespace sortie
