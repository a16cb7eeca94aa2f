#pragma once

namespace sortie {

inline constexpr int kSuccess = 0;
inline constexpr int kRunFailed = 1;
inline constexpr int kBadInput = 2;
inline constexpr int kStopped = 75;  // EX_TEMPFAIL: start it again

}  // namespace sortie
