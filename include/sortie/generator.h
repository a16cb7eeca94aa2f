// Generation from a program of one's own. docs/generation.md is its manual.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "sortie/errors.h"
#include "sortie/job.pb.h"

namespace sortie {

// A loaded model that continues prompts, with all ranks of its mesh as threads of this process.
// Any number of threads may feed and fetch at once, and a prompt joins those that are in flight.
class Generator {
 public:
  // Loads the job's `model` on its mesh. Its `generation` holds the settings, and no prompt.
  // Throws InputError or RunError.
  explicit Generator(const Job& job);
  // Drops the prompts that have not started, and waits for the others.
  ~Generator();
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;

  // Starts on a prompt, and returns at once with its ticket. Tickets count from 0. Throws
  // InputError for a prompt that the model cannot take, which harms no other.
  int64_t feed(std::span<const int64_t> ids);
  int64_t feed(std::span<const int64_t> ids, int64_t max_new_tokens);

  // Waits for a prompt's new tokens. Throws InputError unless the ticket was given and is fetched
  // for the first time, and RunError if a rank has failed.
  std::vector<int64_t> fetch(int64_t ticket);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace sortie
