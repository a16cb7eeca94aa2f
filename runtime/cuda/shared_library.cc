#include "runtime/cuda/shared_library.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include "sortie/errors.h"

namespace sortie::cuda {

SharedLibrary::SharedLibrary(const std::string& file, const char* probe) : file_(file) {
  handle_ = RTLD_DEFAULT;
  if (dlsym(RTLD_DEFAULT, probe) != nullptr) return;
  std::string cause;
  for (const char* folder : {"", "/usr/local/cuda/lib64/"}) {
    handle_ = dlopen((folder + file).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (cause.empty()) cause = dlerror();
  }
  throw RunError(
      fmt::format("cannot load {}. Install it, or add its folder to LD_LIBRARY_PATH.", cause));
}

void* SharedLibrary::find(const char* symbol) const {
  if (void* found = dlsym(handle_, symbol)) return found;
  throw RunError(fmt::format("{} has no {}. Install a newer one.", file_, symbol));
}

}  // namespace sortie::cuda
