// Choosing a token from logits.
#include "kernels/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/sampling.cc"
#include "runtime/cpu/targets.h"
#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

Kernel history_store(const KernelSpec& spec, Workers&) {
  return [history = Cache(spec.outputs[0])](const Launch& launch) {
    for (int64_t row = 0; row < launch.inputs[0].shape[0]; ++row) {
      int64_t* ids = output<int64_t>(launch) + history.start_of(history.lane(launch, row));
      ids[history.position(launch, row)] = input<int64_t>(launch, 2)[row];
    }
  };
}

Kernel penalize_repeats(const KernelSpec& spec, Workers&) {
  return [history = Cache(spec.inputs[3]), held = IndexedAxis::classes_of(spec.inputs[2]),
          penalty = static_cast<float>(spec.attributes.number("penalty"))](const Launch& launch) {
    const int64_t tokens = launch.inputs[2].shape[1];
    for (int64_t row = 0; row < launch.inputs[0].shape[0]; ++row) {
      const float* logits = input(launch, 2) + row * tokens;
      float* result = output(launch) + row * tokens;
      std::copy_n(logits, tokens, result);
      const int64_t* ids = input<int64_t>(launch, 3) + history.start_of(history.lane(launch, row));
      for (const int64_t id : std::span(ids, history.position(launch, row) + 1)) {
        const int64_t token = held.locate_any(id);
        if (token != IndexedAxis::kElsewhere) result[token] = penalized(logits[token], penalty);
      }
    }
  };
}

// NaN if there is one.
float largest_of(const float* logits, int64_t tokens) {
  Floats largest = all(-kInfinity);
  auto has_nan = hn::FirstN(kF32, 0);
  for_vectors({0, tokens}, [&](auto place) HWY_ATTR {
    const Floats logit = place.padded(place.read(logits), -kInfinity);
    largest = hn::Max(largest, logit);
    has_nan = hn::Or(has_nan, hn::IsNaN(logit));
  });
  return hn::AllFalse(kF32, has_nan) ? hn::GetLane(hn::MaxOfLanes(kF32, largest))
                                     : std::numeric_limits<float>::quiet_NaN();
}

// The first place of `wanted`, or else `tokens`.
int64_t find(const float* logits, int64_t tokens, float wanted) {
  int64_t at = 0;
  while (at + kLanes <= tokens && hn::AllFalse(kF32, load(logits + at) == all(wanted)))
    at += kLanes;
  return std::find(logits + at, logits + tokens, wanted) - logits;
}

Kernel logit_peak(const KernelSpec& spec, Workers& workers) {
  return [&workers, first = spec.inputs[0].shard.range().begin](const Launch& launch) {
    const int64_t tokens = launch.inputs[0].shape[1];
    workers.split(launch.inputs[0].shape[0], tokens, [&](Part rows) {
      for (int64_t row = rows.begin; row < rows.end(); ++row) {
        const float* logits = input(launch, 0) + row * tokens;
        const float largest = largest_of(logits, tokens);
        double* peak = output<double>(launch) + 2 * row;
        peak[0] = largest;
        peak[1] = static_cast<double>(first + find(logits, tokens, largest));
      }
    });
  };
}

Kernel highest_peak(const KernelSpec&, Workers&) {
  return [](const Launch& launch) {
    const int64_t width = launch.inputs[0].shape[1];
    for (int64_t row = 0; row < launch.inputs[0].shape[0]; ++row) {
      const double* peaks = input<double>(launch, 0) + row * width;
      const double* best = peaks;
      for (const double* peak = peaks; peak < peaks + width; peak += 2) {
        if (*peak > *best || std::isnan(*peak)) best = peak;
      }
      if (!std::isfinite(*best)) throw BadIndex(describe_bad_logits(), row);
      output<int64_t>(launch)[row] = static_cast<int64_t>(best[1]);
    }
  };
}

// The sum of `worth` over the tokens whose logit is at least `cut`.
template <typename Worth>
double worth_from(float cut, const float* logits, int64_t tokens, const Worth& worth) {
  return sum_over({0, tokens}, [&](auto place) HWY_ATTR {
    return hn::IfThenElseZero(place.read(logits) >= all(cut), worth(place));
  });
}

// The highest cut between the two given that leaves tokens worth `goal`.
template <typename Worth>
float highest_cut(float lowest, float highest, double goal, const float* logits, int64_t tokens,
                  const Worth& worth) {
  const auto logit_at = [](int32_t rank) { return std::bit_cast<float>(rank_of(rank)); };
  const auto suffices = [&](int32_t rank) {
    return worth_from(logit_at(rank), logits, tokens, worth) >= goal;
  };
  return logit_at(last_rank_that(rank_of(std::bit_cast<int32_t>(lowest)),
                                 rank_of(std::bit_cast<int32_t>(highest)), suffices));
}

// The lowest logit that top-k and then top-p keep.
float cut_of(const Sampling& sampling, const float* logits, const float* weights, int64_t tokens,
             float largest) {
  float cut = -kInfinity;
  if (sampling.top_k > 0 && sampling.top_k < tokens) {
    cut = highest_cut(cut, largest, static_cast<double>(sampling.top_k), logits, tokens,
                      [](auto) HWY_ATTR { return all(1); });
  }
  if (sampling.top_p >= 1) return cut;
  const auto weight = [&](auto place) HWY_ATTR { return place.read(weights); };
  const double goal = sampling.top_p * worth_from(cut, logits, tokens, weight);
  return highest_cut(cut, largest, goal, logits, tokens, weight);
}

int64_t choose(const Sampling& sampling, uint64_t draw, const float* logits, int64_t tokens,
               float largest, float* weights) {
  for_vectors({0, tokens}, [&](auto place) HWY_ATTR {
    const Floats below = place.read(logits) - all(largest);
    place.write(exp_nonpositive(below * all(sampling.sharpness)), weights);
  });
  const float cut = cut_of(sampling, logits, weights, tokens, largest);
  Race race;
  for (int64_t token = 0; token < tokens; ++token) {
    if (logits[token] >= cut) race.enter(draw, token, weights[token]);
  }
  return race.winner;
}

Kernel sample(const KernelSpec& spec, Workers& workers) {
  const int64_t tokens = spec.inputs[0].shard.local()[1];
  workers.reserve_scratch(tokens);
  return [&workers, tokens, sampling = Sampling(spec.attributes)](const Launch& launch) {
    constexpr int64_t kCostOfToken = 16;
    workers.split(launch.inputs[0].shape[0], kCostOfToken * tokens, [&](Part rows) {
      for (int64_t row = rows.begin; row < rows.end(); ++row) {
        const float* logits = input(launch, 0) + row * tokens;
        const float largest = largest_of(logits, tokens);
        if (!std::isfinite(largest)) throw BadIndex(describe_bad_logits(), row);
        const uint64_t draw =
            sampling.draw(input<int64_t>(launch, 1)[row], input<int64_t>(launch, 2)[row]);
        output<int64_t>(launch)[row] =
            choose(sampling, draw, logits, tokens, largest, rows.scratch);
      }
    });
  };
}

KernelTable kernels() {
  static constexpr KernelType kKernels[] = {
      {"history_store", history_store},
      {"penalize_repeats", penalize_repeats},
      {"logit_peak", logit_peak},
      {"highest_peak", highest_peak},
      {"sample", sample},
  };
  return kKernels;
}

}  // namespace
}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sortie::cpu {

HWY_EXPORT(kernels);

KernelTable sampling_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace sortie::cpu
#endif
