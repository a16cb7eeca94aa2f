#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "runtime/io/safetensors.h"

namespace sortie {

// A whole tensor in memory, for files that are small.
struct HostTensor {
  TensorType type;
  std::vector<std::byte> bytes;

  template <typename T>
  static HostTensor of(DType dtype, const Shape& shape, const std::vector<T>& values) {
    const std::span raw = std::as_bytes(std::span(values));
    return {{dtype, shape}, {raw.begin(), raw.end()}};
  }

  template <typename T>
  std::vector<T> values() const {
    std::vector<T> values(bytes.size() / sizeof(T));
    std::copy_n(bytes.data(), values.size() * sizeof(T),
                reinterpret_cast<std::byte*>(values.data()));
    return values;
  }

  bool operator==(const HostTensor&) const = default;
};

using HostTensors = std::map<std::string, HostTensor>;

// Leaves out tensors of a type that Sortie lacks.
inline HostTensors read_safetensors(const std::string& path) {
  const SafetensorsReader reader(path);
  HostTensors tensors;
  for (const StoredTensor& stored : reader.tensors()) {
    const std::optional type = stored.type();
    if (!type) continue;
    HostTensor& tensor = tensors[stored.name] = {*type, std::vector<std::byte>(stored.bytes)};
    reader.read(stored, 0, tensor.bytes);
  }
  return tensors;
}

inline void write_safetensors(const std::string& path, const HostTensors& tensors) {
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor.type});
  SafetensorsWriter writer(path, entries);
  int entry = 0;
  for (const auto& [name, tensor] : tensors) writer.write(entry++, 0, tensor.bytes);
  writer.publish();
}

}  // namespace sortie
