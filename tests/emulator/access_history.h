#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/emulator/clock.h"

namespace sortie::emulator {

struct Access {
  std::shared_ptr<const std::string> operation;
  Point end;
  bool writes = false;
};

// For each byte of an allocation, its last write and each stream's last read since. Whatever is
// ordered after those is ordered after all earlier accesses, so no more need be kept.
class AccessHistory {
 public:
  struct Race {
    Access other;
    size_t offset = 0;
  };

  // Call it as operations finish. `before` is what was certain when this one started.
  std::optional<Race> add(size_t begin, size_t end, const Access& access, const Clock& before);

 private:
  using Runs = std::map<size_t, std::vector<Access>>;  // each holds up to the next offset

  Runs::iterator split_at(size_t offset);

  Runs runs_{{0, {}}};
};

}  // namespace sortie::emulator
