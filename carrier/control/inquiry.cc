#include "carrier/control/inquiry.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace sortie {

bool Inquiry::complete() const {
  return std::ranges::all_of(answers_, [](const auto& answer) { return answer.has_value(); });
}

std::string Inquiry::report() const {
  std::string text = "what each rank is doing:";
  for (size_t rank = 0; rank < answers_.size(); ++rank) text += "\n  " + describe(rank);
  return text;
}

std::string Inquiry::suspects() const {
  constexpr size_t kMostNamed = 3;
  std::vector<std::string> busy;
  std::vector<std::string> waiting;
  for (size_t rank = 0; rank < answers_.size(); ++rank) {
    (answers_[rank] && answers_[rank]->waiting ? waiting : busy).push_back(describe(rank));
  }
  std::vector<std::string>& named = busy.empty() ? waiting : busy;
  if (const size_t count = named.size(); count > kMostNamed) {
    named.resize(kMostNamed);
    named.push_back(fmt::format("and {} more", count - kMostNamed));
  }
  return join(named, "; ");
}

std::string Inquiry::describe(size_t rank) const {
  return fmt::format("rank {} {}", rank, answers_[rank] ? answers_[rank]->text : "does not answer");
}

}  // namespace sortie
