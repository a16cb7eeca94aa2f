#include "carrier/folder/fresh_folder.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <ctime>
#include <filesystem>

#include "runtime/io/file.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kParent = "out";
constexpr size_t kLongestStem = 200;

std::string local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%d-%H%M%S", &parts)};
}

}  // namespace

std::string make_fresh_folder(const std::string& job) {
  const std::string stem = fs::path(job).stem();
  const std::string first =
      fmt::format("{}/{}-{}", kParent, stem.size() > kLongestStem ? "job" : stem, local_time());
  for (int number = 1;; ++number) {
    std::string path = number == 1 ? first : fmt::format("{}-{}", first, number);
    std::error_code error;
    // Of runs that start together, one makes each folder.
    fs::create_directory(kParent, error);
    if (!error && fs::create_directory(path, error)) return path;
    if (!error) continue;
    throw InputError(about_file(
        path, fmt::format("cannot make this folder for the results: {}. Name another with --out, "
                          "or keep nothing with --no-save.",
                          error.message())));
  }
}

FreshFolder::~FreshFolder() {
  rmdir(path_.c_str());
}

}  // namespace sortie
