#include "graph/load/text_file.h"

#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr uintmax_t kLargestFile = 64 << 20;

[[noreturn]] void fail(const std::string& path, const std::string& cause) {
  throw InputError(fmt::format("{}: {}", printable(path), cause));
}

}  // namespace

std::string read_small_file(const std::string& path, std::string_view what) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(path, error);
  if (error) fail(path, fmt::format("cannot read the {}: {}.", what, error.message()));
  if (!is_regular_file(status)) {
    fail(path, fmt::format("this is {}, not a {}.",
                           is_directory(status) ? "a folder" : "a pipe or a device", what));
  }
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (!error && size > kLargestFile) {
    fail(path, fmt::format("{} is too large for a {}, which may have {}. Is it the right file?",
                           format_bytes(size), what, format_bytes(kLargestFile)));
  }
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string bytes(error ? 0 : size, '\0');
  if (file) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    fail(path,
         fmt::format("cannot read the {}: {}.", what, std::generic_category().message(errno)));
  }
  return bytes;
}

}  // namespace sortie
