// A row's stats are its mean and the reciprocal of its standard deviation. rms_norm takes the
// mean to be 0, and has no shift.
#include "runtime/cuda/kernels/axis_sums.cuh"
#include "runtime/cuda/kernels/common.cuh"
#include "runtime/cuda/kernels/teams.cuh"

namespace sortie::cuda {
namespace {

// A thread keeps this many quads of a row in registers between passes, and reads any others again.
constexpr int kHeld = kWidestWarpRow / WarpTeam::kStride;

// Calls `body(slot, column)` for this thread's quads. Those not held have the slot kHeld.
template <typename Team, typename Body>
__device__ void for_slots(int64_t width, Body body) {
  int64_t column = 4 * Team::member();
  SORTIE_UNROLL
  for (int slot = 0; slot < kHeld; ++slot, column += Team::kStride) {
    if (column < width) body(slot, column);
  }
  for (; column < width; column += Team::kStride) body(kHeld, column);
}

// This thread's share of one row.
template <typename Team>
class Row {
 public:
  __device__ Row(Span<const float> matrix, int64_t row, int64_t width)
      : matrix_(matrix), first_(row * width), end_(first_ + width) {
    for_slots<Team>(width, [&](int slot, int64_t column) {
      if (slot < kHeld) held_[slot] = load(matrix_, first_ + column, end_);
    });
  }

  __device__ Quad at(int slot, int64_t column) const {
    return slot < kHeld ? held_[slot] : load(matrix_, first_ + column, end_);
  }

 private:
  Span<const float> matrix_;
  int64_t first_;
  int64_t end_;
  Quad held_[kHeld] = {};
};

struct Normalize {
  float mean;
  float scale;

  __device__ float operator()(float x) const { return (x - mean) * scale; }
};

__device__ float sum_of(const Quad& quad, int64_t count) {
  float sum = 0;
  for (int i = 0; i < 4; ++i) sum += i < count ? quad[i] : 0;
  return sum;
}

// The mean of `term(slot, column)` over a row.
template <typename Team, typename Term>
__device__ float mean_of(int64_t width, Term term) {
  float sum = 0;
  for_slots<Team>(
      width, [&](int slot, int64_t column) { sum += sum_of(term(slot, column), width - column); });
  return Team::reduce(sum, Plus()) / static_cast<float>(width > 0 ? width : 1);
}

template <typename Team, bool kCentered>
__global__ void __launch_bounds__(kThreads)
    normalize(float eps, Span<const float> xs, Span<const float> gain, Span<const float> shift,
              Span<float> y, Span<float> stats) {
  const int64_t width = gain.size;
  for (int64_t row = Team::first_row(); row < stats.size / 2; row += Team::teams()) {
    const Row<Team> x(xs, row, width);
    const float mean =
        kCentered ? mean_of<Team>(width, [&](int slot, int64_t at) { return x.at(slot, at); }) : 0;
    const float variance = mean_of<Team>(width, [&](int slot, int64_t at) {
      return each([&](float value) { return (value - mean) * (value - mean); }, x.at(slot, at));
    });
    const Normalize unit{mean, 1 / sqrtf(variance + eps)};
    const auto result = [&](float value, float by, float plus) {
      return fmaf(unit(value), by, plus);
    };
    for_slots<Team>(width, [&](int slot, int64_t at) {
      store(each(result, x.at(slot, at), load(gain, at, width), load(shift, at, shift.size)), y,
            row * width + at, (row + 1) * width);
    });
    if (Team::member() == 0) {
      stats[2 * row] = unit.mean;
      stats[2 * row + 1] = unit.scale;
    }
  }
}

template <bool kCentered>
Kernel norm(const KernelSpec& spec, KernelContext& context) {
  const auto eps = static_cast<float>(spec.attributes.number("eps"));
  return [&context, name = spec.type, eps](const Launch& call) {
    const auto gain = input(call, 1);
    const auto stats = output(call, 1);
    launch_teams(name.c_str(), normalize<WarpTeam, kCentered>, normalize<BlockTeam, kCentered>,
                 stats.size / 2, gain.size, context, eps, input(call, 0), gain,
                 kCentered ? input(call, 2) : Span<const float>(), output(call), stats);
  };
}

// dx is dy * gain, less its components along the directions that normalizing removes.
template <typename Team, bool kCentered>
__global__ void __launch_bounds__(kThreads)
    input_gradient(Span<const float> dys, Span<const float> xs, Span<const float> gain,
                   Span<const float> stats, Span<float> dx) {
  const int64_t width = gain.size;
  for (int64_t row = Team::first_row(); row < stats.size / 2; row += Team::teams()) {
    const Row<Team> dy(dys, row, width);
    const Row<Team> x(xs, row, width);
    const Normalize unit{stats[2 * row], stats[2 * row + 1]};
    float along_ones = 0;
    float along_x = 0;
    for_slots<Team>(width, [&](int slot, int64_t at) {
      const Quad gained = each(Times(), dy.at(slot, at), load(gain, at, width));
      along_ones += sum_of(gained, width - at);
      along_x += sum_of(each(Times(), gained, each(unit, x.at(slot, at))), width - at);
    });
    along_ones = kCentered ? Team::reduce(along_ones, Plus()) / static_cast<float>(width) : 0;
    along_x = Team::reduce(along_x, Plus()) / static_cast<float>(width);
    const auto result = [&](float slope, float by, float value) {
      return fmaf(-unit(value), along_x, fmaf(slope, by, -along_ones)) * unit.scale;
    };
    for_slots<Team>(width, [&](int slot, int64_t at) {
      store(each(result, dy.at(slot, at), load(gain, at, width), x.at(slot, at)), dx,
            row * width + at, (row + 1) * width);
    });
  }
}

template <bool kCentered>
Kernel norm_grad_input(const KernelSpec& spec, KernelContext& context) {
  return [&context, name = spec.type](const Launch& call) {
    const auto gain = input(call, 2);
    const auto stats = input(call, 3);
    launch_teams(name.c_str(), input_gradient<WarpTeam, kCentered>,
                 input_gradient<BlockTeam, kCentered>, stats.size / 2, gain.size, context,
                 input(call, 0), input(call, 1), gain, stats, output(call));
  };
}

struct GainTerm {
  __device__ Quad operator()(int64_t row, int64_t at, int64_t end, Span<const float> dy,
                             Span<const float> x, Span<const float> stats) const {
    const Normalize unit{stats[2 * row], stats[2 * row + 1]};
    return each(Times(), load(dy, at, end), each(unit, load(x, at, end)));
  }
};

Kernel layer_norm_grad_gain(const KernelSpec& spec, KernelContext& context) {
  context.reserve_scratch(SumPlan::kScratchBytes);
  return [&context, accumulate = spec.accumulate](const Launch& call) {
    const auto stats = input(call, 2);
    const auto dgain = output(call);
    launch_axis_sums("layer_norm_grad_gain", context, GainTerm(), {stats.size / 2, dgain.size},
                     {dgain.size}, accumulate, dgain, input(call, 0), input(call, 1), stats);
  };
}

}  // namespace

KernelTable layer_norm_kernels() {
  static constexpr KernelType kKernels[] = {
      {"layer_norm", norm<true>},
      {"layer_norm_grad_input", norm_grad_input<true>},
      {"layer_norm_grad_gain", layer_norm_grad_gain},
      {"rms_norm", norm<false>},
      {"rms_norm_grad_input", norm_grad_input<false>},
  };
  return kKernels;
}

}  // namespace sortie::cuda
