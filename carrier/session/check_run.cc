#include "carrier/session/check_run.h"

#include "carrier/memory/budget.h"
#include "carrier/output/reporter.h"

namespace sortie {

void check_run(const PreparedJob& prepared, const CarrierOptions& options,
               const Operators& operators) {
  if (options.weights_out != nullptr) check_streamable(prepared);
  if (options.rank == 0) check_result(prepared);
  check_stated_memory(prepared, operators);
}

}  // namespace sortie
