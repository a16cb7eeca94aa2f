#include "runtime/exec/parameters.h"

#include <chrono>
#include <thread>

#include "base/ranges.h"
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
  for (const plan::Stage::Held& entry : plan.stages(at.pp).params()) {
    const plan::Param& param = plan.params(entry.param());
    const Shard shard = shard_of(param, plan.mesh().mp(), at.mp);
    held_.push_back({.param = entry.param(),
                     .shard = shard,
                     .elements = {entry.offset(), shard.local().elements()},
                     .owned = param.stages(0) == at.pp && (param.has_split() || at.mp == 0)});
    offsets_[entry.param()] = entry.offset();
  }
  if (plan.has_optimizer()) prepare_update(at, squared_norm);
}

void Parameters::prepare_update(const Coordinates& at, double* squared_norm) {
  const int sharding = plan_.mesh().sharding();
  for (int i = 0; i < state_per_element(plan_.optimizer()); ++i) {
    state_[i] = device_.allocate(trained_elements_ / sharding * sizeof(float));
  }
  std::vector<Range> buckets{{0, trained_elements_}};
  if (sharding > 1) {
    buckets.clear();
    for (const plan::Stage::Bucket& bucket : plan_.stages(at.pp).buckets()) {
      buckets.push_back({bucket.offset(), bucket.elements()});
    }
  }
  for (const Range bucket : buckets) {
    const Range own = share(bucket, sharding, at.sharding);
    parts_.push_back({own, bucket, make_updater(own, bucket.begin / sharding)});
  }

  // Along dp the gradients are equal by now, so those ranks share the work.
  std::vector<Range> counted;
  for (const Held& held : held_) {
    if (!held.owned || held.updated.size == 0) continue;
    const Range part = share(held.updated, plan_.mesh().dp(), at.dp);
    counted.push_back({held.elements.begin + part.begin, part.size});
  }
  add_squared_norm_ = device_.make_square_sum(gradients(), counted, squared_norm);
}

// Also tells each shard within `elements` what is updated of it, and where its state is.
Device::Updater Parameters::make_updater(Range elements, int64_t state_offset) {
  const auto state = [&](int which, int64_t offset) {
    return state_[which] ? floats(state_[which]) + state_offset + offset : nullptr;
  };
  std::vector<Update::Segment> segments;
  for (Held& held : held_) {
    const Range common = overlap(held.elements, elements);
    if (common.size == 0) continue;
    const int64_t offset = common.begin - elements.begin;
    held.updated = {common.begin - held.elements.begin, common.size};
    held.state = {state(0, offset), state(1, offset)};
    const plan::Param& param = plan_.params(held.param);
    segments.push_back({{offset, common.size},
                        static_cast<float>(param.lr_scale()),
                        static_cast<float>(param.weight_decay())});
  }
  const Optimizer& optimizer = plan_.optimizer();
  const Update::Rule rule = optimizer.name() == "sgd"     ? Update::Rule::kSgd
                            : optimizer.name() == "adamw" ? Update::Rule::kAdamW
                                                          : Update::Rule::kAdagrad;
  return device_.make_updater({.rule = rule,
                               .segments = std::move(segments),
                               .weights = weights() + elements.begin,
                               .gradients = gradients() + elements.begin,
                               .first_state = state(0, 0),
                               .second_state = state(1, 0),
                               .momentum = optimizer.momentum(),
                               .beta1 = optimizer.beta1(),
                               .beta2 = optimizer.beta2(),
                               .eps = optimizer.eps()});
}

void Parameters::update(const UpdateStep& step) const {
  const auto clear = [&](int64_t begin, int64_t end) {
    if (begin < end) device_.fill(gradients() + begin, std::byte{0}, (end - begin) * sizeof(float));
  };
  for (const Part& part : parts_) {
    part.update(step);
    clear(part.bucket.begin, part.elements.begin);
    clear(part.elements.end(), part.bucket.end());
  }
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

void Parameters::read(int64_t piece_elements, const Reader& reader, Copies copies) const {
  const DeviceMemory staging = device_.allocate_staging(piece_elements * sizeof(float));
  for (const Held& held : held_) {
    if (!held.owned && copies == Copies::kOwned) continue;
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
