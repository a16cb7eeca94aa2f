// What trainers and tables send one another. Unlike a transfer on a ring, a parcel says what it is
// and how long, so its receiver posts nothing for it, and its sender never waits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace sortie {

// Keeps the memory of parcels that are done with, so that steady steps allocate none.
class ParcelPool {
 public:
  // With room for so many bytes, and with any contents.
  std::string take(size_t bytes);
  void give_back(std::string memory);

 private:
  std::vector<std::string> spare_;  // by size
};

// A header, and then values and arrays, which are read in the order in which they were written.
// Arrays follow the parts of the table that the parcel is from or for.
class Parcel {
 public:
  enum class Kind : int32_t {
    // To a table.
    kRequest,    // for the values of `step`: the ids of each part of rows
    kGradients,  // of `step`: each dense part, then ids and rows for each part of rows
    kCommit,     // a Commit
    kNorm,       // from another table: the squared norm of its summed gradients
    kQuery,      // a Query, then as kRequest; answered once `step` is updated
    // To a trainer. Each has ids and rows for each part of rows.
    kEarlyRows,  // requested for `step`, as they are before the update that precedes it
    kValues,     // for `step`: first a squared norm and each dense part
    kAnswer,     // to a query: first each dense part, if it asked for them
    // From rank 0 to a server's carrier.
    kPause,
  };
  struct Header {
    Kind kind = Kind::kRequest;
    int32_t from = 0;  // a rank
    int64_t step = 0;
  };

  // To be written. `expected` bytes are only a hint. The pool must outlive the parcel.
  Parcel(ParcelPool& pool, const Header& header, size_t expected = 0);
  // To be read, once `size` bytes have been copied to room().
  Parcel(ParcelPool& pool, size_t size);
  // To be read. Its memory is of no pool.
  explicit Parcel(std::string received);
  Parcel(Parcel&& other) noexcept;
  Parcel& operator=(Parcel&&) = delete;
  ~Parcel();

  Header header() const;
  std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(memory_)).first(size_);
  }
  std::span<std::byte> room() { return std::as_writable_bytes(std::span(memory_)).first(size_); }

  template <typename Value>
  void put(const Value& value) {
    static_assert(std::is_trivially_copyable_v<Value>);
    std::memcpy(extend(sizeof value), &value, sizeof value);
  }
  // Room for an array, until the next call.
  template <typename Number>
  std::span<Number> add_array(int64_t count) {
    put(count);
    return {reinterpret_cast<Number*>(extend(count * sizeof(Number))), static_cast<size_t>(count)};
  }
  template <typename Number>
  void put_array(std::span<const Number> numbers) {
    const std::span<Number> room = add_array<Number>(std::ssize(numbers));
    if (!numbers.empty()) std::memcpy(room.data(), numbers.data(), numbers.size_bytes());
  }

  // These throw RunError at the parcel's end.
  template <typename Value>
  Value get() {
    Value value;
    std::memcpy(&value, advance(1, sizeof value), sizeof value);
    return value;
  }
  template <typename Number>
  std::span<const Number> get_array() {
    const auto count = get<size_t>();
    return {reinterpret_cast<const Number*>(advance(count, sizeof(Number))), count};
  }
  // Of an array whose length the reader knows.
  std::span<const float> get_floats(int64_t count);
  void rewind() { read_ = sizeof(Header); }

 private:
  char* extend(size_t bytes);
  const char* advance(size_t count, size_t each);

  ParcelPool* pool_ = nullptr;
  std::string memory_;  // may be longer than the parcel, as growing it would write zeros
  size_t size_ = 0;
  size_t read_ = sizeof(Header);
};

// That all ranks have ended a step, and what their totals say.
struct Commit {
  double lr = 0;
  double normalization = 1;
  bool discard = false;
};

struct Query {
  bool averaged = false;
  bool dense = false;
};

// Carries parcels, in order for each pair of ranks. No call blocks.
class Post {
 public:
  virtual ~Post() = default;

  virtual ParcelPool& pool() = 0;
  // `rank` may be the sender's own.
  virtual void send(int rank, Parcel parcel) = 0;
  // Whether all that was sent will arrive without this rank's further help.
  virtual bool flushed() const = 0;
};

}  // namespace sortie
