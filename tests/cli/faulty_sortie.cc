// The command line with operators that misbehave, for the tests of supervision and of `verify`.
#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "sortie/sortie.h"

namespace {

using sortie::GradientCall;
using sortie::KernelCall;
using sortie::TensorType;

std::vector<TensorType> like_input(std::span<const TensorType> inputs, const sortie::Attributes&) {
  return {inputs[0]};
}

void copy(const sortie::Tensor& from, const sortie::Tensor& to) {
  std::ranges::copy(from.values<std::byte>(), to.values<std::byte>().begin());
}

void pass_on(KernelCall& call) {
  copy(call.inputs[0], call.outputs[0]);
}

void pass_back(const GradientCall& call) {
  copy(call.output_gradients[0], call.input_gradients[0]);
}

void fail_in_step_two(KernelCall& call) {
  pass_on(call);
  if (call.step < 2) return;
  const std::string how = call.attributes.text("how");
  if (how.starts_with("say ")) throw std::runtime_error(how.substr(4));
  if (how == "signal") std::raise(SIGUSR2);
  if (how == "exit") std::_Exit(static_cast<int>(call.attributes.integer("status")));
  if (how == "dawdle") return std::this_thread::sleep_for(std::chrono::seconds(3));
  if (how == "hang") std::fputs("hanging\n", stderr);
  while (how == "hang") std::this_thread::sleep_for(std::chrono::hours(1));
  throw std::runtime_error("the operator gave up");
}

std::vector<TensorType> nothing(std::span<const TensorType>, const sortie::Attributes&) {
  return {};
}

void print_rows(KernelCall& call) {
  std::puts(std::to_string(call.rows).c_str());
}

std::vector<TensorType> pairs(std::span<const TensorType>, const sortie::Attributes&) {
  return {{sortie::DType::kF32, {sortie::kBatch, 2}}};
}

// A source that cannot seek: its fifth call, and no other, emits `value`.
struct SpikeOnce {
  int calls = 0;
  void operator()(KernelCall& call) {
    const double value = ++calls == 5 ? std::stod(call.attributes.text("value")) : 1;
    std::ranges::fill(call.outputs[0].values<float>(), static_cast<float>(value));
    std::puts("emitted");
    std::fflush(stdout);
  }
};

void emit_by_row(KernelCall& call) {
  std::ranges::fill(call.outputs[0].values<float>(), static_cast<float>(call.first_row));
}

// Scales by a factor that follows from all rows so far. `Hooked` puts that in checkpoints.
struct Fading {
  int64_t rows = 0;
  void operator()(KernelCall& call) {
    pass_on(call);
    rows += call.rows * call.attributes.integer("pace");
    for (float& value : call.outputs[0].values<float>()) value *= 9 / static_cast<float>(9 + rows);
  }
};

struct Hooked : Fading {
  std::string save() const {
    if (std::getenv("FAIL_TO_SAVE") != nullptr) throw std::runtime_error("the hook gave up");
    return std::to_string(rows);
  }
  void load(std::string_view saved) {
    if (std::getenv("FAIL_TO_LOAD") != nullptr) throw std::runtime_error("the hook gave up");
    rows = std::stoll(std::string(saved));
  }
};

// Depends on how the batch is cut, so it differs from mesh to mesh.
void add_rows(KernelCall& call) {
  pass_on(call);
  const sortie::Tensor& output = call.outputs[0];
  if (output.dtype == sortie::DType::kI64) {
    for (int64_t& value : output.values<int64_t>()) value += call.rows;
  } else {
    for (float& value : output.values<float>()) value += static_cast<float>(call.rows);
  }
}

// Keeps the gradient's norm, so that only the weights can show the fault.
void negate_unless_whole(const GradientCall& call) {
  pass_back(call);
  if (call.inputs[0].shape[0] == call.attributes.integer("batch_size")) return;
  for (float& value : call.input_gradients[0].values<float>()) value = -value;
}

}  // namespace

int main(int argc, char** argv) {
  const auto with_capture = [kernel = pass_on](KernelCall& call) { kernel(call); };
  const bool is_marked = std::getenv("MARK_STATELESS") != nullptr;
  const sortie::OperatorKernel fading =
      std::getenv("ADD_HOOKS") != nullptr ? sortie::OperatorKernel(Hooked()) : Fading();
  // As NCCL does under NCCL_DEBUG. The line waits in the buffer, as it does in a pipe's.
  if (std::getenv("LIBRARY_LOGS") != nullptr && std::string_view(argv[1]) == "carrier") {
    std::puts("a library's log");
  }
  return sortie::main(argc, argv,
                      {{"fail_in_step_two", like_input, fail_in_step_two, pass_back},
                       {"print_rows", nothing, print_rows},
                       {"spike_once", pairs, SpikeOnce()},
                       {"by_row", pairs, emit_by_row, nullptr, false, is_marked},
                       {"fading", like_input, fading, pass_back},
                       {"hooked", like_input, Hooked(), pass_back},
                       {"captures", like_input, with_capture, pass_back, false, is_marked},
                       {"add_rows", like_input, add_rows, pass_back},
                       {"wrong_gradient", like_input, pass_on, negate_unless_whole}});
}
