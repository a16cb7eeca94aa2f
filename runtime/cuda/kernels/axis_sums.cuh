// Sums over the axes along which one shape broadcasts to another. Think of a matrix with a column
// for each sum and a row for each of its terms. A tall one is cut into parts, whose sums go through
// scratch. The cut depends on the shapes alone.
#pragma once

#include <bit>

#include "kernels/broadcast.h"
#include "runtime/cuda/kernels/common.cuh"

namespace sortie::cuda {

// Some of a tensor's axes, the innermost first.
struct Axes {
  static constexpr int kMost = Shape::kMaxRank / 2;  // kept and summed axes alternate

  int64_t extents[kMost] = {};
  int64_t strides[kMost] = {};
  int rank = 0;
  int64_t elements = 1;

  void add(int64_t extent, int64_t stride) {
    extents[rank] = extent;
    strides[rank++] = stride;
    elements *= extent;
  }

  __device__ int64_t offset_of(int64_t index) const {
    if (rank <= 1) return index * strides[0];
    int64_t offset = 0;
    for (int axis = 0; axis < rank; index /= extents[axis++]) {
      offset += index % extents[axis] * strides[axis];
    }
    return offset;
  }
};

struct SumPlan {
  static constexpr int64_t kEnoughBlocks = 1024;
  static constexpr int64_t kMostParts = 256;
  static constexpr int64_t kLeastRowsPerThread = 4;
  // A matrix is cut only if it is tall enough for 8 threads down a block, which leaves 32 across.
  static constexpr size_t kScratchBytes = kEnoughBlocks * kWarp * sizeof(Quad);

  // `whole` must have elements.
  SumPlan(const Shape& whole, const Shape& sums) {
    const Broadcast<1> walk(whole, {&sums});
    int64_t stride = 1;
    for (int i = 0; i < walk.rank(); stride *= walk.axis(i++).extent) {
      (walk.axis(i).strides[0] == 0 ? rows : columns).add(walk.axis(i).extent, stride);
    }
    run = walk.step(0) == 1 ? walk.run_length() : 1;
    quads = columns.elements / run * divide_up(run, 4);

    const int64_t shares = std::max<int64_t>(rows.elements / kLeastRowsPerThread, 1);
    const uint64_t least_across =
        run == 1 ? 1 : std::bit_ceil<uint64_t>(std::min<int64_t>(quads, kWarp));
    down = static_cast<int>(std::min(std::bit_floor<uint64_t>(shares), kThreads / least_across));
    across = kThreads / down;
    tiles = divide_up(quads, across);
    parts = std::clamp<int64_t>(std::min(shares / down, kEnoughBlocks / tiles), 1, kMostParts);
  }

  Axes rows;
  Axes columns;
  int64_t run;    // columns that are neighbours in memory; if 1, then rows are
  int64_t quads;  // of all runs
  int down;       // a block's threads, as a tile
  int across;
  int64_t tiles;
  int64_t parts;
};

// Adds up the quads of `count` threads, `distance` apart. The first of them gets the sum.
__device__ inline Quad sum_in_block(Quad sum, int place, int count, int distance) {
  __shared__ Quad sums[kThreads];
  for (int half = count / 2; half > 0; half /= 2) {
    if (place >= half && place < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (place < half) sum = each(Plus(), sum, sums[threadIdx.x + half * distance]);
  }
  __syncthreads();  // before the next call writes
  return sum;
}

// blockIdx.y is the part. `sums` has one row for each.
template <typename Term, typename... Inputs>
__global__ void add_rows(Term term, SumPlan plan, bool accumulate, Span<float> sums,
                         Inputs... inputs) {
  // Neighbouring threads read neighbouring memory.
  const int thread = static_cast<int>(threadIdx.x);
  const int down = plan.run == 1 ? thread % plan.down : thread / plan.across;
  const int across = plan.run == 1 ? thread / plan.down : thread % plan.across;
  const int64_t quads_per_run = divide_up(plan.run, 4);
  for (int64_t tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
    const int64_t quad = tile * plan.across + across;
    const int64_t within = quad % quads_per_run * 4;
    const int64_t column = quad / quads_per_run * plan.run + within;
    const int64_t rest = plan.run - within;
    Quad sum{};
    if (quad < plan.quads) {
      const int64_t start = plan.columns.offset_of(column);
      for (int64_t row = blockIdx.y * plan.down + down; row < plan.rows.elements;
           row += plan.parts * plan.down) {
        const int64_t at = start + plan.rows.offset_of(row);
        sum = each(Plus(), sum, term(row, at, at + rest, inputs...));
      }
    }
    sum = sum_in_block(sum, down, plan.down, plan.run == 1 ? 1 : plan.across);
    if (down != 0 || quad >= plan.quads) continue;
    const int64_t at = blockIdx.y * plan.columns.elements + column;
    if (accumulate) sum = each(Plus(), load(sums, at, at + rest), sum);
    store(sum, sums, at, at + rest);
  }
}

struct Elements {
  __device__ Quad operator()(int64_t /*row*/, int64_t at, int64_t end, Span<const float> x) const {
    return load(x, at, end);
  }
};

template <typename Term, typename... Inputs>
void launch_plan(const char* name, const KernelContext& context, Term term, const SumPlan& plan,
                 bool accumulate, Span<float> sums, Inputs... inputs) {
  void (*kernel)(Term, SumPlan, bool, Span<float>, Inputs...) = add_rows<Term, Inputs...>;
  launch(name, kernel, dim3(blocks_for(plan.tiles, 1, context), plan.parts), kThreads,
         context.stream(), term, plan, accumulate, sums, inputs...);
}

// Sums `term(row, at, end, inputs...)`, the quad at element `at` of `whole`, down to `shape`. The
// kernel's factory must reserve SumPlan::kScratchBytes.
template <typename Term, typename... Inputs>
void launch_axis_sums(const char* name, const KernelContext& context, Term term, const Shape& whole,
                      const Shape& shape, bool accumulate, Span<float> sums, Inputs... inputs) {
  if (whole.elements() == 0) {
    if (!accumulate) set_to_zero(sums, context);
    return;
  }
  const SumPlan plan(whole, shape);
  if (plan.parts == 1) return launch_plan(name, context, term, plan, accumulate, sums, inputs...);

  const Span<float> parts = scratch(context, plan.parts * sums.size);
  launch_plan(name, context, term, plan, false, parts, inputs...);
  SumPlan last({plan.parts, sums.size}, {sums.size});
  last.parts = 1;
  launch_plan(name, context, Elements(), last, accumulate, sums, Span<const float>(parts));
}

}  // namespace sortie::cuda
