// What the self-test gives a device to compute.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/types.h"
#include "runtime/device.h"

namespace sortie::doctor {

// Activations are [rows, length, heads * head_dim].
struct Layout {
  int64_t rows = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  bool aligned = true;  // else tensors start one word past a boundary

  Shape activations() const { return {rows, length, heads * head_dim}; }
};

// An operand on the host.
struct Array {
  DType dtype = DType::kF32;
  Shard shard;
  std::shared_ptr<const std::vector<std::byte>> bytes;  // null: arbitrary contents

  Shape shape(const Layout& layout) const { return with_rows(shard.local(), layout.rows); }
};

struct Sample {
  // Sets the work up on tensors in the device's memory, and returns what enqueues it.
  using Prepare = std::function<std::function<void()>(Device&, std::span<const Tensor> inputs,
                                                      std::span<const Tensor> outputs)>;
  std::string type;
  Layout layout;
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  Prepare prepare;
  bool multiplies = false;  // so that its result depends on the Precision
};

// At least one for each kernel type, for the square sum and for each optimizer.
std::vector<Sample> make_samples(const Layout& layout);

}  // namespace sortie::doctor
