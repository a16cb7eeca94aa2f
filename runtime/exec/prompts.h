#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sortie {

struct Prompt {
  int64_t number = 0;  // among all of the job's; it keys the random draws
  std::vector<int64_t> ids;
  int64_t max_new_tokens = 1;  // at least 1, and the cache has room for all but the last
  std::vector<int64_t> end_tokens;
};

// Where a cond that decodes gets its work.
class Prompts {
 public:
  virtual ~Prompts() = default;

  // Called once in each round. All mp ranks of a replica must get the same.
  virtual std::vector<Prompt> take(int64_t at_most) = 0;
  // Called on the first mp rank only.
  virtual void answer(int64_t number, std::span<const int64_t> new_tokens) = 0;
};

}  // namespace sortie
