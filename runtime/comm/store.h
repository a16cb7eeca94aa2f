#pragma once

#include <string>

namespace sortie {

// Opaque ids that ranks hand one another while they connect. Every library starts from this.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  // Waits for some rank to set `key`. Throws RunError at the deadline, or once a rank has failed.
  virtual std::string get(const std::string& key) = 0;
};

}  // namespace sortie
