// Sortie's command line with two operators that only sleep, so that eight ranks can each have a
// "device" of their own on any machine. schedules.py drives it.
#include <sys/prctl.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>

#include "sortie/sortie.h"

namespace {

using sortie::Attributes;
using sortie::GradientCall;
using sortie::KernelCall;
using sortie::TensorType;

// Sleeps for as many milliseconds as an attribute says, give or take the share `jitter`. Ops with
// the same `seed` draw alike, and so do all runs.
class Sleeper {
 public:
  explicit Sleeper(const char* duration) : duration_(duration) {}

  void sleep(const Attributes& attributes) {
    if (!std::exchange(seeded_, true)) {
      std::seed_seq seed{attributes.integer("seed"), int64_t{duration_[0]}};
      random_.seed(seed);
    }
    const double factor =
        1 + attributes.number("jitter") * std::uniform_real_distribution(-1.0, 1.0)(random_);
    std::this_thread::sleep_for(
        std::chrono::duration<double, std::milli>(attributes.number(duration_) * factor));
  }

 private:
  const char* duration_;
  bool seeded_ = false;
  std::minstd_rand random_;
};

std::vector<TensorType> like_first(std::span<const TensorType> inputs,
                                   const Attributes& /*unused*/) {
  return {inputs[0]};
}

void pass_on(KernelCall& call) {
  std::ranges::copy(call.inputs[0].values<float>(), call.outputs[0].values<float>().begin());
}

auto sleeping_gradient(const char* duration) {
  return [sleeper = Sleeper(duration)](const GradientCall& call) mutable {
    sleeper.sleep(call.attributes);
  };
}

}  // namespace

int main(int argc, char** argv) {
  prctl(PR_SET_TIMERSLACK, 1);  // else every sleep is 50 microseconds longer
  const auto forward = [sleeper = Sleeper("forward")](KernelCall& call) mutable {
    sleeper.sleep(call.attributes);
    pass_on(call);
  };
  // `work` is on the activations' path, so its gradient is I. That of `weigh` feeds only a
  // parameter, so it is W.
  return sortie::main(argc, argv,
                      {{.name = "work",
                        .shapes = like_first,
                        .kernel = forward,
                        .gradient = sleeping_gradient("input")},
                       {.name = "weigh",
                        .shapes = like_first,
                        .kernel = pass_on,
                        .gradient = sleeping_gradient("weight")}});
}
