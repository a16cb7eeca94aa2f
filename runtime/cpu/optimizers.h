#pragma once

#include <span>

#include "runtime/cpu/workers.h"
#include "runtime/device.h"

namespace sortie::cpu {

double sum_squares(const float* values, Range range, Workers& workers);

void apply_update(const Update& update, Workers& workers);

// These run on the calling thread.
double sum_squares(const float* values, Range range);
void apply_update(const Update& update, const Update::Segment& segment, const StepScalars& now);
// values = kept * values + added * others
void mix(std::span<float> values, double kept, const float* others, double added);

}  // namespace sortie::cpu
