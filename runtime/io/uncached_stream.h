#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "runtime/io/file.h"

namespace sortie {

// Writes consecutive bytes of a file past the page cache, where the file system allows that.
// Filling the cache costs a core several times as much, and evicts what the job reads. Throws
// RunError.
class UncachedStream {
 public:
  UncachedStream(const File& file, int64_t offset);
  ~UncachedStream();

  void append(std::span<const std::byte> bytes);
  // Writes what is left.
  void flush();

 private:
  struct Buffer;

  int64_t write_uncached(int64_t offset, std::span<const std::byte> bytes) const;

  const File& file_;
  std::unique_ptr<Buffer> buffer_;
  int64_t base_;   // the offset that the buffer's start stands for, a whole number of blocks
  int64_t begin_;  // these two are of the unwritten bytes in the buffer
  int64_t end_;
};

}  // namespace sortie
