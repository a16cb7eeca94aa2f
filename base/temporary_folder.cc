#include "base/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {

TemporaryFolder::TemporaryFolder()
    : path_(std::filesystem::temp_directory_path() / "sortie-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) {
    throw RunError("cannot make " + printable(path_) + ": " +
                   std::generic_category().message(errno) + ". Set TMPDIR to a writable folder.");
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TemporaryFolder::write(std::string_view name, std::string_view contents) const {
  const std::filesystem::path file = path(name);
  std::filesystem::create_directories(file.parent_path());
  std::ofstream stream(file, std::ios::binary);
  if (!(stream << contents << std::flush))
    throw RunError("cannot write " + printable(file.c_str()));
  return file;
}

}  // namespace sortie
