// A stream through operators of one's own. This binary has every command of `sortie`:
//
//   seq 1 20 | build/examples/stream run examples/stream/job.pbtxt --quiet
#include <algorithm>
#include <deque>
#include <iostream>
#include <numeric>

#include "sortie/sortie.h"

namespace {

using sortie::Attributes;
using sortie::KernelCall;
using sortie::TensorType;
using Inputs = std::span<const TensorType>;
using Outputs = std::vector<TensorType>;

// One number in each row.
const TensorType kNumbers{sortie::DType::kF32, {sortie::kBatch}};

Outputs no_input_to_numbers(Inputs inputs, const Attributes& /*attributes*/) {
  if (!inputs.empty()) throw sortie::InputError("it takes no input");
  return {kNumbers};
}

Outputs numbers_to_numbers(Inputs inputs, const Attributes& /*attributes*/) {
  if (inputs.size() != 1 || inputs[0] != kNumbers)
    throw sortie::InputError("it takes one F32 [-1]");
  return {kNumbers};
}

Outputs numbers_to_nothing(Inputs inputs, const Attributes& attributes) {
  numbers_to_numbers(inputs, attributes);
  return {};
}

// A source. Waiting for input is no stall, however long it takes.
void read_numbers(KernelCall& call) {
  const std::span numbers = call.outputs[0].values<float>();
  size_t count = 0;
  while (count < numbers.size() && std::cin >> numbers[count]) ++count;
  if (!std::cin && !std::cin.eof())
    throw sortie::RunError("the input has a word that is no number");
  call.rows = static_cast<int64_t>(count);
  call.end_of_stream = !std::cin;
}

// Keeps state: each op of the job gets its own copy.
class MovingAverage {
 public:
  void operator()(KernelCall& call) {
    const int64_t width = std::max<int64_t>(1, call.attributes.integer("window"));
    std::ranges::transform(
        call.inputs[0].values<float>(), call.outputs[0].values<float>().begin(), [&](float number) {
          window_.push_back(number);
          if (std::ssize(window_) > width) window_.pop_front();
          return std::reduce(window_.begin(), window_.end()) / static_cast<float>(window_.size());
        });
  }

 private:
  std::deque<float> window_;
};

// Emits fewer rows than it gets.
void keep_above(KernelCall& call) {
  const double threshold = call.attributes.number("threshold");
  call.rows = 0;
  for (const float number : call.inputs[0].values<float>()) {
    if (number > threshold) call.outputs[0].values<float>()[call.rows++] = number;
  }
}

// A sink.
void print(KernelCall& call) {
  for (const float number : call.inputs[0].values<float>()) std::cout << number << '\n';
  std::cout.flush();
}

}  // namespace

int main(int argc, char** argv) {
  return sortie::main(
      argc, argv,
      {{.name = "read_numbers", .shapes = no_input_to_numbers, .kernel = read_numbers},
       {.name = "moving_average", .shapes = numbers_to_numbers, .kernel = MovingAverage()},
       {.name = "keep_above",
        .shapes = numbers_to_numbers,
        .kernel = keep_above,
        .changes_rows = true},
       {.name = "print", .shapes = numbers_to_nothing, .kernel = print}});
}
