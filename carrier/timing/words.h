// The wording that the summary, the diagnosis and the report share.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "sortie/timings.pb.h"

namespace sortie {

std::string format_ms(double milliseconds);           // "12.3 us", "4.56 ms", "1.20 s"
std::string format_share(double part, double whole);  // "12%"

// A part of a rank's step.
struct TimeColumn {
  const char* name;
  timing::Activity activity;
  double (timing::Timings::Rank::*ms)() const;
};

inline constexpr auto kTimeColumns = std::to_array<TimeColumn>({
    {"input", timing::INPUT, &timing::Timings::Rank::input_ms},
    {"forward", timing::FORWARD, &timing::Timings::Rank::forward_ms},
    {"backward", timing::BACKWARD, &timing::Timings::Rank::backward_ms},
    {"optimizer", timing::OPTIMIZER, &timing::Timings::Rank::optimizer_ms},
    {"reduction", timing::REDUCTION, &timing::Timings::Rank::reduction_ms},
    {"collectives", timing::COLLECTIVES, &timing::Timings::Rank::collectives_ms},
    {"transfers", timing::TRANSFERS, &timing::Timings::Rank::transfers_ms},
    {"output", timing::OUTPUT, &timing::Timings::Rank::output_ms},
    {"waiting", timing::WAITING, &timing::Timings::Rank::waiting_ms},
});

// Those in which some rank spent time.
std::vector<TimeColumn> used_columns(const timing::Timings& timings);

const char* name_of(timing::Activity activity);

// The time that a rank needs whatever its peers do.
double busy_ms(const timing::Timings::Rank& rank);

// Ranks start and end their steps at slightly different times.
double own_step_ms(const timing::Timings::Rank& rank);

// A few lines for the end of a run: the ranks, the links and the diagnosis.
std::string summarize(const timing::Timings& timings);

}  // namespace sortie
