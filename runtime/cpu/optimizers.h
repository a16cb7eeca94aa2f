#pragma once

#include "runtime/cpu/workers.h"
#include "runtime/device.h"

namespace sortie::cpu {

double sum_squares(const float* values, Range range, Workers& workers);

void apply_update(const Update& update, const UpdateStep& now, Workers& workers);

}  // namespace sortie::cpu
