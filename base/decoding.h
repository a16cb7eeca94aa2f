// What a cond that decodes gives a model in each round, in the order of the model's inputs. All are
// I64. The model gives back one token for each pick.
#pragma once

#include <array>

namespace sortie::decoding {

enum Column {
  // A row for each token that passes through the model.
  kIds,
  kLanes,  // its sequence's part of the key-value cache
  kPositions,
  // A row for each token to choose.
  kPicks,    // the row above that it follows
  kStreams,  // these two key its random draw: the prompt's number, and its own position
  kPlaces,
  kColumns,
};

inline constexpr std::array<const char*, kColumns> kNames{"input_ids", "lanes",   "position_ids",
                                                          "picks",     "streams", "places"};

}  // namespace sortie::decoding
