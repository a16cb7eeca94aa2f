#pragma once

#include <functional>
#include <string>

namespace sortie {

// Describes this host, then tests its devices and rings, a line at a time. Throws RunError if a
// test failed, and ends the process if one hangs.
void run_doctor(const std::function<void(const std::string&)>& print);

}  // namespace sortie
