#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

#include "runtime/io/safetensors.h"

namespace sortie {

// All that a SafetensorsWriter puts before the bytes of the tensors.
std::string safetensors_preamble(const std::vector<SafetensorsWriter::Entry>& entries);

// Writes the bytes of a WeightsWriter's one file to a stream that cannot seek. Throws RunError.
class WeightsStream {
 public:
  using Entry = SafetensorsWriter::Entry;

  // Entries are all F32, all F16 or all BF16. Writes nothing yet. Throws InputError for what cannot
  // be saved, and for a stream that has already failed.
  WeightsStream(std::ostream& out, std::vector<Entry> entries);

  // `values` are F32, from element `first` of the whole tensor on. They must follow those before.
  // Throws Overflow.
  void write(int entry, int64_t first, std::span<const std::byte> values);

  // Flushes the stream, once it has every element.
  void finish();

 private:
  void put(std::span<const std::byte> bytes, bool flush = false);

  std::ostream& out_;
  std::vector<Entry> entries_;
  int next_entry_ = 0;
  int64_t next_element_ = 0;
  int64_t bytes_written_ = 0;
  std::vector<uint16_t> narrowed_;
};

}  // namespace sortie
