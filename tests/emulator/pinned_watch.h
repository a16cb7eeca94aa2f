#pragma once

#include <string>
#include <vector>

#include "tests/emulator/access_history.h"
#include "tests/emulator/emulator.h"

namespace sortie::emulator {

// The host's accesses to pinned memory cannot be seen, so this looks at their effects. From an
// operation's call until the host has learnt that it is over, what it reads must not change, and
// what it has written reads as poison.
class PinnedWatch {
 public:
  // At the call of an operation that reads `range`.
  void lend(Bytes range, const Access& reader);
  // Before and after an operation's body.
  void prepare(Bytes range);
  void withhold(Bytes range, const Access& writer);
  // A host thread now knows this much.
  void release(const Clock& known);
  void forget(Bytes range);
  void forget_all();

 private:
  struct Loan {
    Bytes range;
    Access access;
    size_t checksum = 0;   // of what should be there
    std::string withheld;  // what a writer wrote
  };

  static bool verify(const Loan& loan);
  // Checks the loans that are `chosen`, and ends those of writers and, if asked, those of readers.
  void settle(const std::function<bool(const Loan&)>& chosen, bool readers_too);

  std::vector<Loan> loans_;
};

}  // namespace sortie::emulator
