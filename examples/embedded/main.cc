// Builds a job in code, and trains it on two carriers that are threads of this process. The model
// learns sin(x) through an activation of its own. Given a folder, it goes on from what is there.
//
//   build/examples/embedded 127.0.0.1:29500
#include <cmath>
#include <future>
#include <iostream>

#include "sortie/sortie.h"

namespace {

using sortie::Attributes;
using sortie::TensorType;

// A source of x and sin(x). A row's values depend only on its number, so any mesh gets the same,
// and a checkpoint needs nothing of it.
sortie::Operator samples() {
  const TensorType column{sortie::DType::kF32, {sortie::kBatch, 1}};
  return {.name = "samples",
          .shapes =
              [=](std::span<const TensorType>, const Attributes&) {
                return std::vector{column, column};
              },
          .kernel =
              [](sortie::KernelCall& call) {
                for (int64_t row = 0; row < call.rows; ++row) {
                  const float x =
                      static_cast<float>((call.first_row + row) * 37 % 101) / 101 * 6 - 3;
                  call.outputs[0].values<float>()[row] = x;
                  call.outputs[1].values<float>()[row] = std::sin(x);
                }
              },
          .stateless = true};
}

// x / (1 + |x|). It lies between a parameter and the loss, so it needs a gradient too.
sortie::Operator softsign() {
  return {.name = "softsign",
          .shapes =
              [](std::span<const TensorType> inputs, const Attributes&) {
                if (inputs.size() != 1 || inputs[0].dtype != sortie::DType::kF32) {
                  throw sortie::InputError("it takes one F32 tensor");
                }
                return std::vector{inputs[0]};
              },
          .kernel =
              [](sortie::KernelCall& call) {
                const std::span x = call.inputs[0].values<float>();
                const std::span y = call.outputs[0].values<float>();
                for (size_t i = 0; i < x.size(); ++i) y[i] = x[i] / (1 + std::abs(x[i]));
              },
          .gradient =
              [](const sortie::GradientCall& call) {
                const std::span x = call.inputs[0].values<float>();
                const std::span dy = call.output_gradients[0].values<float>();
                const std::span dx = call.input_gradients[0].values<float>();
                for (size_t i = 0; i < x.size(); ++i)
                  dx[i] = dy[i] / std::pow(1 + std::abs(x[i]), 2.0F);
              }};
}

void add_op(sortie::Task& task, const std::string& type, const std::vector<std::string>& inputs,
            const std::vector<std::string>& outputs) {
  sortie::Op& op = *task.add_op();
  op.set_type(type);
  for (const std::string& input : inputs) op.add_inputs(input);
  for (const std::string& output : outputs) op.add_outputs(output);
}

// A task that starts with a linear layer, whose output has the task's name.
sortie::Task& add_layer(sortie::Program& program, const std::string& name, const std::string& input,
                        int64_t in, int64_t out) {
  sortie::Param& weight = *program.add_param();
  weight.set_name(name + ".weight");
  weight.add_shape(out);
  weight.add_shape(in);
  sortie::Param& bias = *program.add_param();
  bias.set_name(name + ".bias");
  bias.add_shape(out);
  sortie::Task& task = *program.add_task();
  task.set_name(name);
  add_op(task, "linear", {input, weight.name(), bias.name()}, {name});
  return task;
}

sortie::Job sine_job() {
  sortie::Job job;
  sortie::Program& program = *job.mutable_program();
  sortie::Task& source = *program.add_task();
  source.set_name("draw");
  source.set_type(sortie::Task::SOURCE);
  add_op(source, "samples", {}, {"x", "target"});
  add_op(add_layer(program, "hidden", "x", 1, 32), "softsign", {"hidden"}, {"features"});
  add_op(add_layer(program, "guess", "features", 32, 1), "mse", {"guess", "target"}, {"loss"});
  program.add_loss("loss");

  job.mutable_mesh()->set_pp(2);
  job.mutable_data()->set_batch_size(64);
  job.mutable_optimizer()->set_name("adamw");
  job.mutable_optimizer()->set_lr(0.03);
  job.mutable_optimizer()->set_decay("cosine");
  job.set_steps(500);
  job.mutable_checkpoint()->set_every(250);
  return job;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3) throw sortie::InputError("usage: embedded HOST:PORT [OUT_FOLDER]");
  const sortie::Job job = sine_job();
  const sortie::Operators operators{samples(), softsign()};
  const std::string out = argc > 2 ? argv[2] : "";
  const auto run = [&](int rank) {
    sortie::run_carrier(job, {.rank = rank, .master = argv[1], .out = out, .resume = !out.empty()},
                        operators);
  };
  std::future<void> second = std::async(std::launch::async, run, 1);
  run(0);
  second.get();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
