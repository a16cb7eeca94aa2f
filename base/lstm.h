// The working memory that the lstm kernels pass one another. It is U8 [rows, T, bytes], and each
// device lays it out as it likes, so none has to write the padding.
#pragma once

#include <cstdint>

namespace sortie::lstm {

inline constexpr int64_t kGates = 4;  // input, forget, cell and output, as in torch.nn.LSTM

// For each position: its x, its gates, its c, and the h before it.
constexpr int64_t saved_bytes(int64_t features, int64_t hidden) {
  return (features + (kGates + 2) * hidden) * static_cast<int64_t>(sizeof(float));
}

// For each position the gates' gradients, and room for those of a row's h and c.
constexpr int64_t gradient_bytes(int64_t hidden) {
  return (kGates + 2) * hidden * static_cast<int64_t>(sizeof(float));
}

}  // namespace sortie::lstm
