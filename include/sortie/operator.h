// Operators of one's own. docs/cpp-api.md has examples.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "sortie/tensor.h"

namespace sortie {

// An op's `attr` entries. A getter throws InputError for a value of another type, and for a
// missing one unless it is given a fallback.
class Attributes {
 public:
  using Value = std::variant<double, int64_t, std::string, bool>;
  using Map = std::map<std::string, Value, std::less<>>;

  Attributes() = default;
  Attributes(std::initializer_list<Map::value_type> entries) : entries_(entries) {}

  double number(std::string_view name) const;  // takes an integer too
  double number(std::string_view name, double fallback) const;
  int64_t integer(std::string_view name) const;
  int64_t integer(std::string_view name, int64_t fallback) const;
  std::string text(std::string_view name) const;
  std::string text(std::string_view name, std::string_view fallback) const;
  bool flag(std::string_view name, bool fallback = false) const;

  void set(const std::string& name, Value value) { entries_[name] = std::move(value); }
  const Map& entries() const { return entries_; }

 private:
  Map entries_;
};

// One micro-batch of one op. Tensors are whole and in host memory, and may have 0 rows.
struct KernelCall {
  std::span<const Tensor> inputs;
  std::span<const Tensor> outputs;
  const Attributes& attributes;
  int64_t step = 0;  // from 1
  // Where this micro-batch starts, counting the rows of all steps and replicas. A source that
  // emits rows first_row, first_row + 1, ... gives the same stream on any mesh.
  int64_t first_row = 0;
  // The rows that the outputs have room for. An operator with `changes_rows` may lower it.
  int64_t rows = 0;
  // A source sets this once it has nothing more. The rows of this call still count.
  bool end_of_stream = false;
};

struct GradientCall {
  std::span<const Tensor> inputs;
  std::span<const Tensor> outputs;
  std::span<const Tensor> output_gradients;
  std::span<const Tensor> input_gradients;  // zeroed; shaped like the inputs, and always F32
  const Attributes& attributes;
};

// Gives the outputs' types; kBatch stands for the rows. Throws InputError to refuse the inputs.
using ShapeRule =
    std::function<std::vector<TensorType>(std::span<const TensorType>, const Attributes&)>;

// A kernel whose state goes into checkpoints.
template <typename Callable>
concept Checkpointed = requires(Callable kernel, std::string_view state) {
  { kernel.save() } -> std::convertible_to<std::string>;
  kernel.load(state);
};

// Anything that can be called with a KernelCall. Each op of a job gets its own copy, so it can keep
// state.
class OperatorKernel : public std::function<void(KernelCall&)> {
 public:
  OperatorKernel() = default;
  OperatorKernel(std::nullptr_t) {}

  template <std::invocable<KernelCall&> Callable>
  requires(!std::same_as<Callable, OperatorKernel>) OperatorKernel(Callable callable)
      : function(std::move(callable)),
        has_members_(!std::is_empty_v<Callable> && !std::is_pointer_v<Callable>) {
    if constexpr (Checkpointed<Callable>) {
      save_ = [](function& self) -> std::string { return self.target<Callable>()->save(); };
      load_ = [](function& self, std::string_view state) { self.target<Callable>()->load(state); };
    }
  }

  bool has_members() const { return has_members_; }  // or captures
  bool has_hooks() const { return save_ != nullptr; }
  // Only with hooks.
  std::string save() { return save_(*this); }
  void load(std::string_view state) { load_(*this, state); }

 private:
  bool has_members_ = false;
  std::string (*save_)(function&) = nullptr;
  void (*load_)(function&, std::string_view) = nullptr;
};

struct Operator {
  std::string name;
  ShapeRule shapes;
  OperatorKernel kernel;
  // Needed only where a loss depends on a trained parameter through this operator.
  std::function<void(const GradientCall&)> gradient = nullptr;
  // The kernel may emit fewer rows than it gets. A source, which has no inputs, always may.
  bool changes_rows = false;
  // What the kernel captures does not change its results from one step to the next, so a run may
  // resume although the kernel has no `save` and `load`.
  bool stateless = false;
};

using Operators = std::vector<Operator>;

}  // namespace sortie
