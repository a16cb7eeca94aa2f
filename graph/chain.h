// A chain of opaque layers, such as PyTorch modules. Their owner supplies each chunk's F, I and W,
// and keeps their parameters and saved state. The Plan orders that work and carries its results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/builder.h"

namespace sortie {

// The types of a chain's kernels. Each reads at most one token of bytes, and writes at most one.
inline constexpr std::string_view kChainForward = "forward";
inline constexpr std::string_view kChainBackward = "backward";  // only I, if a W follows
inline constexpr std::string_view kChainWeight = "weight";
// Computes nothing: it marks where the kernel before it has added to a shared gradient.
inline constexpr std::string_view kChainAdded = "added";

struct ChainChunk {
  int first_layer = 0;
  int end_layer = 0;
  int stage = 0;
  std::string name;
};

struct ChainPlacement {
  std::vector<ChainChunk> chunks;
  plan::Plan outline;  // with the mesh, the schedule and the micro-batches, but no graph
  bool splits_backward = false;
  uint64_t digest = 0;  // of the settings that are not in these, for ranks to compare
};

// Cuts the layers as the job says, or else into equal runs. Throws InputError.
ChainPlacement place_chain(const Job& job, const SourceMap& map,
                           const std::vector<std::string>& layers);

// What the owner has learnt by running the layers once.
struct ChainSizes {
  // Gradients that replicas or stages sum, in one flat buffer.
  struct Shared {
    std::vector<int> chunks;  // that add to it
    int64_t elements = 0;
    bool wide = false;  // F64, not F32
  };
  int64_t batch_rows = 1;
  std::vector<int64_t> token_bytes;  // the most between each chunk and the next, either way
  bool tokens_vary = false;          // so that only the bytes in use should travel
  std::vector<Shared> shared;        // the Plan's parameters
  // Numbers that all ranks add up as a round ends: the squared norm, and then the sums and counts
  // of the Plan's losses. The first two of those are the loss, and the rest are the owner's.
  int sums = 7;
  std::optional<double> clip_norm = std::nullopt;
};

// A verified Plan with a graph that trains and one that evaluates. If tokens vary, its rows are
// equal parts of a token, not samples. Throws InputError.
plan::Plan build_chain_plan(const Job& job, const SourceMap& map,
                            const std::vector<ChainChunk>& chunks, const ChainSizes& sizes,
                            const PassObserver& observer);

}  // namespace sortie
