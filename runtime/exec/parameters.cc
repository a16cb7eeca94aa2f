#include "runtime/exec/parameters.h"

#include <chrono>
#include <thread>

#include "proto/views.h"
#include "runtime/io/weights.h"

namespace sortie {

void synchronize(Device& device) {
  constexpr std::chrono::seconds kPatience{60};
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (const Event event = device.record(); !event.done(); std::this_thread::yield()) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    throw RunError(device.description() + " did not finish a copy within 60 s.");
  }
}

Parameters::Parameters(const plan::Plan& plan, const Coordinates& at, Device& device,
                       double* squared_norm)
    : plan_(plan),
      device_(device),
      trained_elements_(plan.stages(at.pp).trained_elements()),
      offsets_(plan.params_size()),
      weights_(device.allocate(plan.stages(at.pp).elements() * sizeof(float))),
      gradients_(device.allocate(trained_elements_ * sizeof(float))) {
  std::vector<Range> counted;
  std::vector<Update::Segment> segments;
  for (const plan::Stage::Held& entry : plan.stages(at.pp).params()) {
    const plan::Param& param = plan.params(entry.param());
    const Shard shard = shard_of(param, plan.mesh().mp(), at.mp);
    const Held& held = held_.emplace_back(
        Held{.param = entry.param(),
             .shard = shard,
             .elements = {entry.offset(), shard.local().elements()},
             .owned = param.stages(0) == at.pp && (param.has_split() || at.mp == 0)});
    offsets_[held.param] = entry.offset();
    if (!param.trained()) continue;
    segments.push_back({held.elements, static_cast<float>(param.lr_scale()),
                        static_cast<float>(param.weight_decay())});
    if (!held.owned) continue;
    // Replicas have equal gradients by now, so they share the work.
    const Range part = share(held.elements.size, plan.mesh().dp(), at.dp);
    counted.push_back({held.elements.begin + part.begin, part.size});
  }
  if (!plan.has_optimizer()) return;
  add_squared_norm_ = device.make_square_sum(gradients(), counted, squared_norm);
  prepare_update(std::move(segments));
}

void Parameters::prepare_update(std::vector<Update::Segment> segments) {
  const Optimizer& optimizer = plan_.optimizer();
  const Update::Rule rule = optimizer.name() == "sgd"     ? Update::Rule::kSgd
                            : optimizer.name() == "adamw" ? Update::Rule::kAdamW
                                                          : Update::Rule::kAdagrad;
  const size_t bytes = trained_elements_ * sizeof(float);
  if (state_per_element(optimizer) > 0) first_state_ = device_.allocate(bytes);
  if (state_per_element(optimizer) > 1) second_state_ = device_.allocate(bytes);
  update_ = device_.make_updater({.rule = rule,
                                  .segments = std::move(segments),
                                  .weights = floats(weights_),
                                  .gradients = floats(gradients_),
                                  .first_state = floats(first_state_),
                                  .second_state = floats(second_state_),
                                  .momentum = optimizer.momentum(),
                                  .beta1 = optimizer.beta1(),
                                  .beta2 = optimizer.beta2(),
                                  .eps = optimizer.eps()});
}

void Parameters::load(const WeightFiles* files) {
  int64_t largest = 0;
  for (const Held& held : held_) largest = std::max(largest, held.elements.size);
  const bool direct = device_.shares_host_memory();
  const DeviceMemory staging = device_.allocate_staging(direct ? 0 : largest * sizeof(float));
  for (const Held& held : held_) {
    const plan::Param& param = plan_.params(held.param);
    float* values = direct ? weights_of(held.param) : floats(staging);
    if (files != nullptr && files->contains(param.name())) {
      files->read(param.name(), held.shard, values);
    } else {
      initialize_weights(param.init(), plan_.seed(), param.name(), held.shard, values);
    }
    if (direct) continue;
    device_.upload(weights_of(held.param), values, held.elements.size * sizeof(float));
    synchronize(device_);
  }
}

void Parameters::read(int64_t piece_elements, const Reader& reader) const {
  const DeviceMemory staging = device_.allocate_staging(piece_elements * sizeof(float));
  for (const Held& held : held_) {
    for (int64_t first = 0; first < held.elements.size; first += piece_elements) {
      const std::span piece(floats(staging), std::min(piece_elements, held.elements.size - first));
      device_.download(piece.data(), weights_of(held.param) + first, piece.size_bytes());
      synchronize(device_);
      reader(held, first, piece);
    }
  }
}

void Parameters::discard_gradients() {
  device_.fill(gradients(), std::byte{0}, trained_elements_ * sizeof(float));
}

}  // namespace sortie
