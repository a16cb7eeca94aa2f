// The safetensors format: a little-endian 64-bit length, that much JSON, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/shard.h"
#include "runtime/io/file.h"
#include "sortie/tensor.h"

namespace sortie {

// A tensor as a file's header describes it. Its dtype and rank may be ones that Sortie lacks.
struct StoredTensor {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  int64_t offset = 0;  // from the start of the file
  int64_t bytes = 0;

  std::optional<TensorType> type() const;  // absent if Sortie has no such type
  std::string describe() const;            // F32 [5, 6]
};

// Whether a file starts as a safetensors file does. It may still be damaged.
bool starts_like_safetensors(const InputFile& file);

// Checks a file against every rule of the format, and reads parts of it on demand.
class SafetensorsReader {
 public:
  // These throw InputError that names the file and the cause.
  explicit SafetensorsReader(const std::string& path) : SafetensorsReader(InputFile(path)) {}
  explicit SafetensorsReader(InputFile file);

  const InputFile& file() const { return file_; }
  InputFile& file() { return file_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  const std::vector<StoredTensor>& tensors() const { return tensors_; }  // by name
  std::vector<std::string> names() const;

  const StoredTensor* find(std::string_view name) const;
  // Throws InputError that suggests the nearest name.
  const StoredTensor& at(std::string_view name) const;

  // Copies a tensor's bytes, from `first_byte` on. Throws RunError.
  void read(const StoredTensor& tensor, int64_t first_byte, std::span<std::byte> out) const;

 private:
  InputFile file_;
  std::map<std::string, std::string> metadata_;
  std::vector<StoredTensor> tensors_;
};

// Writes a file piece by piece, in any order. Nothing appears at `path` before publish(), which
// replaces what was there. Throws RunError that names the file.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    TensorType type;

    int64_t bytes() const {
      return type.shape.elements() * static_cast<int64_t>(size_of(type.dtype));
    }
  };

  // Throws InputError for a name that the format cannot hold, or that comes twice.
  static void check_names(const std::vector<Entry>& entries);
  // All that comes before the bytes of the tensors.
  static std::string preamble(const std::vector<Entry>& entries);

  SafetensorsWriter(const std::string& path, const std::vector<Entry>& entries);

  // `entry` is an index into the constructor's list.
  void write(int entry, int64_t first_byte, std::span<const std::byte> bytes);
  // For writing by other means. Entries of one width follow one another, in their order.
  const File& file() const { return staged_.file(); }
  int64_t offset_of(int entry) const { return places_.at(entry).begin; }
  // The caller must have written every byte.
  void publish() { staged_.publish(); }

 private:
  StagedFile staged_;
  std::vector<Range> places_;
};

}  // namespace sortie
