#pragma once

#include <string_view>

namespace sortie {

// The only argument of an agent, and its greeting. It is no command for people.
inline constexpr std::string_view kAgentWord = "--serve-launcher";

// The far end of `run --hosts`. It takes a job from standard input, supervises this host's ranks,
// and sends back what they write. It ends them if the launcher goes. Throws LineLost.
void run_agent();

}  // namespace sortie
