// Each area of the extension is one file, with one function here and one line in module.cc.
#pragma once

#include <nanobind/nanobind.h>

namespace sortie::python {

namespace nb = nanobind;

void bind_arrays(nb::module_& module);
void bind_chain(nb::module_& module);
void bind_errors(nb::module_& module);
void bind_jobs(nb::module_& module);
void bind_runs(nb::module_& module);

}  // namespace sortie::python
