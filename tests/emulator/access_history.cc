#include "tests/emulator/access_history.h"

namespace sortie::emulator {

std::optional<AccessHistory::Race> AccessHistory::add(size_t begin, size_t end,
                                                      const Access& access, const Clock& before) {
  const auto first = split_at(begin);
  const auto last = split_at(end);
  const auto same_stream = [&](const Access& old) { return old.end.stream == access.end.stream; };

  std::optional<Race> race;
  for (auto run = first; run != last && !race; ++run) {
    for (const Access& old : run->second) {
      if ((old.writes || access.writes) && !same_stream(old) && !before.covers(old.end)) {
        race = Race{old, run->first};
      }
    }
  }

  if (access.writes) {
    runs_.erase(std::next(first), last);
    first->second.assign(1, access);
    return race;
  }
  for (auto run = first; run != last; ++run) {
    std::erase_if(run->second, [&](const Access& old) { return !old.writes && same_stream(old); });
    run->second.push_back(access);
  }
  return race;
}

AccessHistory::Runs::iterator AccessHistory::split_at(size_t offset) {
  const auto next = runs_.upper_bound(offset);
  return runs_.try_emplace(next, offset, std::prev(next)->second);
}

}  // namespace sortie::emulator
