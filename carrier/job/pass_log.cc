#include "carrier/job/pass_log.h"

#include <glog/logging.h>

#include <sstream>
#include <string>

namespace sortie {

PassObserver pass_log() {
  if (!VLOG_IS_ON(4)) return {};
  return [before = std::string()](std::string_view pass, const std::string& printed) mutable {
    VLOG(4) << "after " << pass << (printed == before ? ": the same" : ":");
    if (printed == before) return;
    before = printed;
    // glog cuts a long message short.
    std::istringstream lines(printed);
    for (std::string line; std::getline(lines, line);) VLOG(4) << "  " << line;
  };
}

}  // namespace sortie
