// Choosing a token from logits. A block takes a row.
#include "kernels/sampling.h"
#include "runtime/cuda/kernels/common.cuh"
#include "runtime/cuda/kernels/indices.cuh"

namespace sortie::cuda {
namespace {

constexpr int kMostThreads = 1024;

unsigned threads_for(int64_t tokens) {
  constexpr int64_t kTokensPerThread = 32;
  return std::clamp<int64_t>(round_up(tokens / kTokensPerThread, kWarp), kWarp, kMostThreads);
}

__global__ void store_ids(CheckedCache history, Span<const int64_t> lanes,
                          Span<const int64_t> positions, Span<const int64_t> ids,
                          Span<int64_t> memory, Faults faults) {
  for (int64_t row = grid_thread(); row < ids.size; row += grid_threads()) {
    const CheckedCache::Place place = history.find(row, lanes, positions, faults);
    if (place.exists()) memory[history.start_of(place.lane) + place.position] = ids[row];
  }
}

Kernel history_store(const KernelSpec& spec, KernelContext& context) {
  return [&context, history = CheckedCache(spec.outputs[0], context)](const Launch& call) {
    const auto ids = input<int64_t>(call, 2);
    launch("history_store", store_ids, blocks_for(ids.size, kThreads, context), kThreads,
           context.stream(), history, input<int64_t>(call, 0), input<int64_t>(call, 1), ids,
           output<int64_t>(call), Faults(context));
  };
}

// Threads that meet the same id write the same value.
__global__ void __launch_bounds__(kMostThreads)
    penalize_rows(CheckedCache history, IndexedAxis held, float penalty, int64_t tokens,
                  Span<const int64_t> lanes, Span<const int64_t> positions,
                  Span<const float> logits, Span<const int64_t> ids, Span<float> result,
                  Faults faults) {
  for (int64_t row = blockIdx.x; row < lanes.size; row += gridDim.x) {
    const int64_t first = row * tokens;
    for (int64_t at = first + threadIdx.x; at < first + tokens; at += blockDim.x) {
      result[at] = logits[at];
    }
    __syncthreads();
    const CheckedCache::Place place = history.find(row, lanes, positions, faults);
    for (int64_t i = threadIdx.x; place.exists() && i <= place.position; i += blockDim.x) {
      const int64_t token = held.locate_any(ids[history.start_of(place.lane) + i]);
      if (token == IndexedAxis::kElsewhere) continue;
      result[first + token] = penalized(logits[first + token], penalty);
    }
  }
}

Kernel penalize_repeats(const KernelSpec& spec, KernelContext& context) {
  return [&context, history = CheckedCache(spec.inputs[3], context),
          held = IndexedAxis::classes_of(spec.inputs[2]),
          penalty = static_cast<float>(spec.attributes.number("penalty"))](const Launch& call) {
    const Shape& shape = call.inputs[2].shape;
    launch("penalize_repeats", penalize_rows, blocks_for(shape[0], 1, context),
           threads_for(shape[1]), context.stream(), history, held, penalty, shape[1],
           input<int64_t>(call, 0), input<int64_t>(call, 1), input(call, 2),
           input<int64_t>(call, 3), output(call), Faults(context));
  };
}

// Keeps NaN.
struct Highest {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

// All threads of the block must call each member, and all get the same result.
struct Logits {
  Span<const float> matrix;
  int64_t row;
  int64_t tokens;

  // Combines `term(token, logit)` over the row.
  template <typename T, typename Combine, typename Term>
  __device__ T fold(T result, Combine combine, Term term) const {
    for (int64_t token = threadIdx.x; token < tokens; token += blockDim.x) {
      result = combine(result, term(token, matrix[row * tokens + token]));
    }
    return block_reduce(result, combine);
  }

  __device__ float largest() const {
    return fold(-INFINITY, Highest(), [](int64_t, float logit) { return logit; });
  }

  // The first place of `wanted`, or else `tokens`.
  __device__ int64_t find(float wanted) const {
    return -fold(-tokens, Highest(),
                 [&](int64_t token, float logit) { return logit == wanted ? -token : -tokens; });
  }

  // The sum of `worth(logit)` over the logits of at least `cut`.
  template <typename Worth>
  __device__ double worth_from(float cut, Worth worth) const {
    return fold(0.0, Plus(),
                [&](int64_t, float logit) -> double { return logit >= cut ? worth(logit) : 0; });
  }

  // The highest cut between the two given that leaves tokens worth `goal`.
  template <typename Worth>
  __device__ float highest_cut(float lowest, float highest, double goal, Worth worth) const {
    const auto logit_at = [](int32_t rank) { return __int_as_float(rank_of(rank)); };
    return logit_at(
        last_rank_that(rank_of(__float_as_int(lowest)), rank_of(__float_as_int(highest)),
                       [&](int32_t rank) { return worth_from(logit_at(rank), worth) >= goal; }));
  }
};

__global__ void __launch_bounds__(kMostThreads)
    find_peaks(int64_t tokens, int64_t first_token, Span<const float> matrix, Span<double> peaks) {
  for (int64_t row = blockIdx.x; row < peaks.size / 2; row += gridDim.x) {
    const Logits logits{matrix, row, tokens};
    const float largest = logits.largest();
    const int64_t token = logits.find(largest);
    if (threadIdx.x != 0) continue;
    peaks[2 * row] = largest;
    peaks[2 * row + 1] = static_cast<double>(first_token + token);
  }
}

Kernel logit_peak(const KernelSpec& spec, KernelContext& context) {
  return [&context, first = spec.inputs[0].shard.range().begin](const Launch& call) {
    const Shape& shape = call.inputs[0].shape;
    launch("logit_peak", find_peaks, blocks_for(shape[0], 1, context), threads_for(shape[1]),
           context.stream(), shape[1], first, input(call, 0), output<double>(call));
  };
}

int add_logits_check(KernelContext& context) {
  return context.add_index_check([](int64_t) { return describe_bad_logits(); });
}

__global__ void compare_peaks(int check, int64_t width, Span<const double> peaks,
                              Span<int64_t> chosen, Faults faults) {
  for (int64_t row = grid_thread(); row < chosen.size; row += grid_threads()) {
    int64_t best = row * width;
    for (int64_t at = best; at < (row + 1) * width; at += 2) {
      if (peaks[at] > peaks[best] || peaks[at] != peaks[at]) best = at;
    }
    const bool finite = fabs(peaks[best]) < INFINITY;
    if (!finite) faults.report(check, row, 0);
    chosen[row] = finite ? static_cast<int64_t>(peaks[best + 1]) : 0;
  }
}

Kernel highest_peak(const KernelSpec&, KernelContext& context) {
  return [&context, check = add_logits_check(context)](const Launch& call) {
    const Shape& shape = call.inputs[0].shape;
    launch("highest_peak", compare_peaks, blocks_for(shape[0], kThreads, context), kThreads,
           context.stream(), check, shape[1], input<double>(call, 0), output<int64_t>(call),
           Faults(context));
  };
}

__device__ int64_t choose(const Sampling& sampling, uint64_t draw, const Logits& logits,
                          float largest) {
  const auto weight = [&](float logit) { return expf((logit - largest) * sampling.sharpness); };
  float cut = -INFINITY;
  if (sampling.top_k > 0 && sampling.top_k < logits.tokens) {
    cut = logits.highest_cut(cut, largest, static_cast<double>(sampling.top_k),
                             [](float) { return 1.0F; });
  }
  if (sampling.top_p < 1) {
    cut = logits.highest_cut(cut, largest, sampling.top_p * logits.worth_from(cut, weight), weight);
  }
  Race own;
  const double best = logits.fold(0.0, Highest(), [&](int64_t token, float logit) {
    if (logit >= cut) own.enter(draw, token, weight(logit));
    return own.speed;
  });
  return -block_reduce(own.speed == best ? -own.winner : -logits.tokens, Highest());
}

__global__ void __launch_bounds__(kMostThreads)
    draw_tokens(Sampling sampling, int check, int64_t tokens, Span<const float> matrix,
                Span<const int64_t> streams, Span<const int64_t> positions, Span<int64_t> chosen,
                Faults faults) {
  for (int64_t row = blockIdx.x; row < chosen.size; row += gridDim.x) {
    const Logits logits{matrix, row, tokens};
    const float largest = logits.largest();
    const bool finite = fabsf(largest) < INFINITY;
    const int64_t token =
        finite ? choose(sampling, sampling.draw(streams[row], positions[row]), logits, largest) : 0;
    if (threadIdx.x != 0) continue;
    if (!finite) faults.report(check, row, 0);
    chosen[row] = token;
  }
}

Kernel sample(const KernelSpec& spec, KernelContext& context) {
  return [&context, sampling = Sampling(spec.attributes),
          check = add_logits_check(context)](const Launch& call) {
    const Shape& shape = call.inputs[0].shape;
    launch("sample", draw_tokens, blocks_for(shape[0], 1, context), threads_for(shape[1]),
           context.stream(), sampling, check, shape[1], input(call, 0), input<int64_t>(call, 1),
           input<int64_t>(call, 2), output<int64_t>(call), Faults(context));
  };
}

}  // namespace

KernelTable sampling_kernels() {
  static constexpr KernelType kKernels[] = {
      {"history_store", history_store},
      {"penalize_repeats", penalize_repeats},
      {"logit_peak", logit_peak},
      {"highest_peak", highest_peak},
      {"sample", sample},
  };
  return kKernels;
}

}  // namespace sortie::cuda
