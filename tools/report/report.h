#pragma once

#include <string>

#include "sortie/operator.h"

namespace sortie {

// Writes one self-contained page about the run in `folder`: to `path`, or into the folder if that
// is empty. Returns the page's path. Throws InputError.
std::string write_report(const std::string& folder, const std::string& path,
                         const Operators& operators);

}  // namespace sortie
