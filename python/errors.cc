// InputError, RunError, PeerFailure and Stopped that leave a bound function become the exceptions
// of those names in sortie._errors.
#include <cstring>

#include "carrier/control/control.h"
#include "python/areas.h"

namespace sortie::python {
namespace {

void set_error(const char* type, const std::exception& error) {
  // A message may quote a file's name, or a piece of one, that is not UTF-8.
  const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const auto text = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "backslashreplace"));
  PyErr_SetObject(nb::module_::import_("sortie._errors").attr(type).ptr(), text.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    set_error("InputError", error);
  } catch (const PeerFailure& error) {
    set_error("PeerFailure", error);
  } catch (const Stopped& error) {
    set_error("Stopped", error);
  } catch (const RunError& error) {
    set_error("RunError", error);
  }
}

}  // namespace

void bind_errors(nb::module_& /*module*/) {
  nb::register_exception_translator(translate);
}

}  // namespace sortie::python
