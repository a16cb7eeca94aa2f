#include "carrier/session/whereabouts.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "sortie/plan.pb.h"

namespace sortie {

Whereabouts::Watch::Watch(Whereabouts& whereabouts, int graph, int64_t step)
    : control_(whereabouts.control_) {
  whereabouts.graph_ = &whereabouts.plan_.graphs(graph);
  whereabouts.step_ = step;
  whereabouts.leave();
  whereabouts.answer_.reset();
  control_.set_witness(&whereabouts);
}

void Whereabouts::answer(const std::string& wait) {
  const std::scoped_lock lock(mutex_);
  if (!asked_.exchange(false)) return;
  answer_ = {fmt::format("is in step {}, where {}", step_, wait), true};
}

std::optional<Activity> Whereabouts::testify() {
  const std::scoped_lock lock(mutex_);
  if (answer_) return std::exchange(answer_, std::nullopt);
  const plan::Instruction* const running = running_.load(std::memory_order_relaxed);
  asked_ = running == nullptr;
  if (running != nullptr) {
    return Activity{fmt::format("is in step {}, inside {}", step_, describe(*running))};
  }
  doorbell_.ring();
  return std::nullopt;
}

std::string Whereabouts::describe(const plan::Instruction& instruction) const {
  std::string text = instruction.type().empty()
                         ? "the instruction " + plan::Instruction::Kind_Name(instruction.kind())
                         : "operator " + quote(instruction.type());
  if (instruction.has_task()) text += " of task " + quote(plan_.tasks(instruction.task()).name());
  if (!instruction.outputs().empty()) {
    text += ", computing " + quote(graph_->values(instruction.outputs(0)).name());
  }
  return text;
}

}  // namespace sortie
