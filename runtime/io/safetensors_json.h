// The JSON of safetensors headers and of the index of a sharded model.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/safetensors.h"

namespace sortie {

inline constexpr std::string_view kMetadataKey = "__metadata__";

struct SafetensorsHeader {
  std::map<std::string, std::string> metadata;
  std::vector<StoredTensor> tensors;  // their offsets count from the end of the header
};

// The parsers check the form of each entry, and throw InputError that names `path`.
SafetensorsHeader parse_safetensors_header(const std::string& path, std::string_view text);
// Tensor name -> file name.
std::map<std::string, std::string> parse_weight_map(const std::string& path, std::string_view text);

// In quotes, escaped. Throws InputError unless `text` is UTF-8.
std::string json_string(const std::string& text);

}  // namespace sortie
