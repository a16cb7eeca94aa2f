// What a carrier learns from the environment that its launcher gave it.
#pragma once

#include <optional>
#include <string>

namespace sortie {

inline constexpr const char* kTokenVariable = "SORTIE_TOKEN";
// Only `run` sets these two, to descriptors that the rank inherits.
inline constexpr const char* kListenerVariable = "SORTIE_LISTENER_FD";
inline constexpr const char* kLastWordsVariable = "SORTIE_LAST_WORDS_FD";

struct RankAddress {
  int rank = 0;
  std::string master;
};

// Each from its flag if that was given, else from torchrun's variables. Throws InputError.
RankAddress locate_rank(std::optional<int> rank_flag, const std::string& master_flag,
                        int world_size);

std::string job_token();

// The descriptor that `variable` names, or -1. This process's children get neither.
int take_descriptor(const char* variable);

}  // namespace sortie
