#include "launch/invocation.h"

#include <glog/logging.h>

namespace sortie {

void start_logging(const Invocation& asked) {
  FLAGS_logtostderr = true;
  if (asked.verbosity) FLAGS_v = *asked.verbosity;
  if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("sortie");
}

}  // namespace sortie
