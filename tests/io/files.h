// Making and inspecting files for the tests in this folder.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include "runtime/io/safetensors.h"
#include "tests/support/host_tensors.h"

namespace sortie {

template <typename T>
std::string raw(const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const char*>(values.data());
  return {bytes, bytes + values.size() * sizeof(T)};
}

template <typename T>
std::vector<T> counting(int64_t count, int64_t first = 0) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), static_cast<T>(first));
  return values;
}

inline HostTensor counting_floats(const Shape& shape, int64_t first = 0) {
  return HostTensor::of(DType::kF32, shape, counting<float>(shape.elements(), first));
}

// A safetensors file with exactly this header.
inline std::string framed(const std::string& header, const std::string& data = "") {
  return raw<uint64_t>({header.size()}) + header + data;
}

inline std::string contents_of(const std::string& path) {
  std::string contents(std::filesystem::file_size(path), ' ');
  std::ifstream(path, std::ios::binary).read(contents.data(), std::ssize(contents));
  return contents;
}

inline std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

// Lowers a resource limit for a while. Beyond RLIMIT_FSIZE, writes fail as on a full disk.
class ScopedLimit {
 public:
  using Resource = decltype(RLIMIT_FSIZE);

  ScopedLimit(Resource resource, rlim_t limit)
      : resource_(resource), handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(resource, &before_);
    const rlimit lowered{limit, before_.rlim_max};
    setrlimit(resource, &lowered);
  }
  ScopedLimit(const ScopedLimit&) = delete;
  ScopedLimit& operator=(const ScopedLimit&) = delete;
  ~ScopedLimit() {
    setrlimit(resource_, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  Resource resource_;
  void (*handler_)(int);
  rlimit before_{};
};

inline constexpr const char* kLfsPointer =
    "version https://git-lfs.github.com/spec/v1\noid sha256:0123456789abcdef\nsize 548105171\n";

}  // namespace sortie
