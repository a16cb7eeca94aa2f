// A stream through operators of one's own. This binary has every command of `sortie`:
//
//   seq 1 20 | build/examples/stream run examples/stream/job.pbtxt --quiet
#include <algorithm>
#include <deque>
#include <iostream>
#include <iterator>
#include <limits>
#include <numeric>
#include <sstream>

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
class ReadNumbers {
 public:
  void operator()(KernelCall& call) {
    const std::span numbers = call.outputs[0].values<float>();
    size_t count = 0;
    while (count < numbers.size() && std::cin >> numbers[count]) ++count;
    if (!std::cin && !std::cin.eof())
      throw sortie::RunError("the input has a word that is no number");
    call.rows = static_cast<int64_t>(count);
    call.end_of_stream = !std::cin;
    taken_ += call.rows;
  }

  // A run that resumes gets the same input again, and passes over what it has had.
  std::string save() const { return std::to_string(taken_); }
  void load(std::string_view saved) {
    const int64_t wanted = std::stoll(std::string(saved));
    for (float number = 0; taken_ < wanted; ++taken_) {
      if (!(std::cin >> number)) throw sortie::RunError("the input is shorter than it was");
    }
  }

 private:
  int64_t taken_ = 0;
};

// Keeps state: each op of the job gets its own copy, which checkpoints save and load.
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

  std::string save() const {
    std::ostringstream text;
    text.precision(std::numeric_limits<float>::max_digits10);
    for (const float number : window_) text << number << ' ';
    return text.str();
  }
  void load(std::string_view saved) {
    std::istringstream text{std::string(saved)};
    window_.assign(std::istream_iterator<float>(text), {});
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
      {{.name = "read_numbers", .shapes = no_input_to_numbers, .kernel = ReadNumbers()},
       {.name = "moving_average", .shapes = numbers_to_numbers, .kernel = MovingAverage()},
       {.name = "keep_above",
        .shapes = numbers_to_numbers,
        .kernel = keep_above,
        .changes_rows = true},
       {.name = "print", .shapes = numbers_to_nothing, .kernel = print}});
}
