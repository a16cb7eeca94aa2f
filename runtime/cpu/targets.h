// Takes the place of <hwy/foreach_target.h>: compiles the file that HWY_TARGET_INCLUDE names once
// for each instruction set that is worth its build time. All of these have vectors of a size that
// is known when compiling, which the kernels rely on.
#ifndef SORTIE_RUNTIME_CPU_TARGETS_H_
#define SORTIE_RUNTIME_CPU_TARGETS_H_

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#include <hwy/foreach_target.h>

#endif
