#include "runtime/io/weights_stream.h"

#include <fmt/core.h>

#include <cerrno>
#include <ostream>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "runtime/io/encoding.h"
#include "runtime/io/weights_writer.h"
#include "sortie/errors.h"

namespace sortie {

WeightsStream::WeightsStream(std::ostream& out, std::vector<Entry> entries)
    : out_(out), entries_(std::move(entries)) {
  SafetensorsWriter::check_names(entries_);
  if (!out) throw InputError("the stream for the weights has failed already. Is it open?");
}

void WeightsStream::write(int entry, int64_t first, std::span<const std::byte> values) {
  const auto& [name, type] = entries_.at(entry);
  const int64_t count = std::ssize(values) / static_cast<int64_t>(sizeof(float));
  if (entry != next_entry_ || first != next_element_ || count > type.shape.elements() - first) {
    throw std::logic_error(fmt::format("a piece of {} is out of order", quote(name)));
  }
  next_element_ += count;
  if (next_element_ == type.shape.elements()) {
    ++next_entry_;
    next_element_ = 0;
  }
  if (type.dtype == DType::kF32) return put(values);
  narrowed_.resize(count);
  if (!narrow(values.data(), type.dtype, narrowed_)) throw Overflow(name);
  put(std::as_bytes(std::span(narrowed_)));
}

void WeightsStream::finish() {
  if (next_entry_ < std::ssize(entries_)) {
    throw std::logic_error(fmt::format("{} is not complete", quote(entries_[next_entry_].name)));
  }
  put({}, /*flush=*/true);
}

// A stream tells no cause, unless it throws one or leaves it in errno.
void WeightsStream::put(std::span<const std::byte> bytes, bool flush) {
  const std::string preamble = bytes_written_ == 0 ? safetensors_preamble(entries_) : "";
  std::string cause;
  errno = 0;
  try {
    out_.write(preamble.data(), std::ssize(preamble));
    out_.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    if (flush) out_.flush();
    if (!out_) cause = errno != 0 ? std::generic_category().message(errno) : "it reports a failure";
  } catch (const std::exception& error) {
    cause = error.what();
  }
  if (!cause.empty()) {
    throw RunError(fmt::format("cannot write the weights to their stream: {}.", cause));
  }
  bytes_written_ += std::ssize(preamble) + std::ssize(bytes);
}

}  // namespace sortie
