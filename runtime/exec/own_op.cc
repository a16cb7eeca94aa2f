#include "runtime/exec/own_op.h"

#include <fmt/core.h>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {

std::string OwnOp::name() const {
  return fmt::format("{}/{}/{}{}", identity_.task, identity_.type, identity_.ordinal,
                     identity_.validates ? "/validation" : "");
}

std::string OwnOp::description() const {
  return fmt::format("op {} of task {}", quote(identity_.type), quote(identity_.task));
}

bool OwnOp::is_exempt() const {
  if (foreign() != nullptr) return stateless_ || identity_.validates;
  return stateless_ && !kernel_.has_hooks();
}

bool OwnOp::has_hooks() const {
  return foreign() != nullptr ? foreign()->has_hooks : kernel_.has_hooks();
}

std::string OwnOp::obstacle() const {
  if (foreign() != nullptr || kernel_.has_hooks()) return "";
  if (kernel_.has_members()) return "its kernel has members or captures, and no hooks";
  // The place in a pipe or a socket is state too.
  return identity_.is_source ? "it is a source that may not go by first_row, and has no hooks" : "";
}

std::string OwnOp::remedy() const {
  if (foreign() != nullptr) return foreign()->remedy;
  return "Give the kernel `std::string save()` and `void load(std::string_view)`. Or, if it keeps "
         "nothing that changes its results, set `stateless` in its Operator.";
}

OpState OwnOp::save() {
  if (foreign() != nullptr) return foreign()->take_state();
  if (kernel_.has_hooks()) return {OpState::Kind::kSaved, kernel_.save()};
  return obstacle().empty() ? OpState() : OpState{OpState::Kind::kUnsaved, obstacle()};
}

void OwnOp::load(std::string_view saved) {
  if (foreign() != nullptr) return foreign()->give_state(saved);
  if (!kernel_.has_hooks()) throw RunError("its kernel has no hooks any more.");
  kernel_.load(saved);
}

}  // namespace sortie
