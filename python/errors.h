// Errors between the languages. InputError, RunError, PeerFailure and Stopped that leave a bound
// function become the exceptions of those names in sortie._errors.
#pragma once

#include <string>

#include "python/areas.h"

namespace sortie::python {

// A line such as "ValueError: bad row", and after it the traceback. Needs the GIL.
std::string describe(const nb::python_error& error);

}  // namespace sortie::python
