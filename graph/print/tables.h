// The remote updater's tables, and their edges, in the Plan's printed forms. Each is empty for a
// Plan without tables.
#pragma once

#include <string>
#include <vector>

#include "sortie/plan.pb.h"

namespace sortie {

std::string summarize_tables(const plan::Plan& plan);
std::string tables_to_text(const plan::Plan& plan);
std::string tables_to_dot(const plan::Plan& plan);
void explain_tables(const plan::Plan& plan, int rank, std::vector<std::string>& lines);

}  // namespace sortie
