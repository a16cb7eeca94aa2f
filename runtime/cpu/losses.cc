// Losses, as sums and counts. Cross entropy comes in two halves, so that ranks which share the
// classes exchange two numbers for each label, not the logits.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/types.h"
#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/losses.cc"
#include "runtime/cpu/targets.h"
#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

void write_totals(const Launch& launch, bool accumulate, std::initializer_list<double> values) {
  double* total = output<double>(launch);
  for (const double value : values) {
    *total = accumulate ? *total + value : value;
    ++total;
  }
}

// What a gradient is multiplied by. The count, if there is one, is the last input.
double weight_per_item(const Launch& launch, double weight) {
  if (launch.inputs.back().dtype != DType::kF64) return weight;
  const double count = launch.inputs.back().values<double>()[0];
  return count == 0 ? 0 : weight / count;
}

// The lowest finite float stands for an empty sum, so that subtracting it gives no NaN.
float log_sum_exp(const float* logits, int64_t classes) {
  Floats largest = all(kLowest);
  for_vectors({0, classes}, [&](auto place) HWY_ATTR {
    largest = hn::Max(largest, place.padded(place.read(logits), kLowest));
  });
  largest = hn::MaxOfLanes(kF32, largest);
  const double sum = sum_over({0, classes}, [&](auto place) HWY_ATTR {
    return exp_nonpositive(place.read(logits) - largest);
  });
  return sum == 0 ? kLowest : hn::GetLane(largest) + std::log(static_cast<float>(sum));
}

Kernel logit_stats(const KernelSpec& spec, Workers& workers) {
  return [&workers, axis = IndexedAxis::classes_of(spec.inputs[0])](const Launch& launch) {
    const int64_t classes = launch.inputs[0].shape.back();
    const Tensor& labels = launch.inputs[1];
    workers.split(labels.shape.elements(), 3 * classes, [&](Part items) {
      for (int64_t item = items.begin; item < items.end(); ++item) {
        const float* logits = input(launch, 0) + item * classes;
        const bool ignored = input<int64_t>(launch, 1)[item] == kIgnoredLabel;
        const int64_t label = ignored ? IndexedAxis::kElsewhere : axis.find(labels, item);
        float* stats = output(launch) + 2 * item;
        stats[0] = log_sum_exp(logits, classes);
        stats[1] = label == IndexedAxis::kElsewhere ? 0 : logits[label];
      }
    });
  };
}

void write_softmax(const float* logits, int64_t classes, float lse, float factor, float* to) {
  for_vectors({0, classes}, [&](auto place) HWY_ATTR {
    place.write(exp_nonpositive(place.read(logits) - all(lse)) * all(factor), to);
  });
}

Kernel logit_stats_grad(const KernelSpec& spec, Workers& workers) {
  return [&workers, axis = IndexedAxis::classes_of(spec.inputs[1])](const Launch& launch) {
    const int64_t classes = launch.inputs[1].shape.back();
    const Tensor& labels = launch.inputs[2];
    workers.split(labels.shape.elements(), 3 * classes, [&](Part items) {
      for (int64_t item = items.begin; item < items.end(); ++item) {
        float* dlogits = output(launch) + item * classes;
        if (input<int64_t>(launch, 2)[item] == kIgnoredLabel) {
          std::fill_n(dlogits, classes, 0.0F);
          continue;
        }
        const float* dstats = input(launch, 0) + 2 * item;
        write_softmax(input(launch, 1) + item * classes, classes, input(launch, 3)[2 * item],
                      dstats[0], dlogits);
        const int64_t label = axis.find(labels, item);
        if (label != IndexedAxis::kElsewhere) dlogits[label] += dstats[1];
      }
    });
  };
}

// The log-sum-exp over all classes, from the `width` stats that the shards have for one label.
double combined_lse(const float* stats, int64_t width) {
  if (width == 2) return stats[0];
  double largest = kLowest;
  for (int64_t i = 0; i < width; i += 2) largest = std::max<double>(largest, stats[i]);
  double sum = 0;
  for (int64_t i = 0; i < width; i += 2) sum += std::exp(stats[i] - largest);
  return largest + std::log(sum);
}

Kernel cross_entropy_sum(const KernelSpec& spec, Workers&) {
  return [accumulate = spec.accumulate](const Launch& launch) {
    const int64_t width = launch.inputs[0].shape.back();
    const int64_t items = launch.inputs[1].shape.elements();
    double sum = 0;
    double count = 0;
    for (int64_t item = 0; item < items; ++item) {
      if (input<int64_t>(launch, 1)[item] == kIgnoredLabel) continue;
      const float* stats = input(launch, 0) + item * width;
      sum += combined_lse(stats, width);
      for (int64_t i = 1; i < width; i += 2) sum -= stats[i];
      ++count;
    }
    write_totals(launch, accumulate, {sum, count});
  };
}

Kernel cross_entropy_sum_grad(const KernelSpec& spec, Workers&) {
  return [weight = spec.attributes.number("weight")](const Launch& launch) {
    const int64_t width = launch.inputs[0].shape.back();
    const int64_t items = launch.inputs[1].shape.elements();
    const double factor = weight_per_item(launch, weight);
    for (int64_t item = 0; item < items; ++item) {
      const float* stats = input(launch, 0) + item * width;
      float* dstats = output(launch) + item * width;
      if (factor == 0 || input<int64_t>(launch, 1)[item] == kIgnoredLabel) {
        std::fill_n(dstats, width, 0.0F);
        continue;
      }
      const double lse = combined_lse(stats, width);
      for (int64_t i = 0; i < width; i += 2) {
        dstats[i] = static_cast<float>(factor * std::exp(stats[i] - lse));
        dstats[i + 1] = static_cast<float>(-factor);
      }
    }
  };
}

double squared_error(const float* x, const float* target, Range range) {
  return sum_over(range, [&](auto place) HWY_ATTR {
    const Floats error = place.read(x) - place.read(target);
    return error * error;
  });
}

Kernel mse_sum(const KernelSpec& spec, Workers& workers) {
  return [&workers, accumulate = spec.accumulate](const Launch& launch) {
    const int64_t count = launch.inputs[0].shape.elements();
    const double sum = workers.sum(count, 1, [&](Range part) {
      return squared_error(input(launch, 0), input(launch, 1), part);
    });
    write_totals(launch, accumulate, {sum, static_cast<double>(count)});
  };
}

void write_error(const float* x, const float* target, Range range, float factor, float* to) {
  for_vectors(range, [&](auto place) HWY_ATTR {
    place.write((place.read(x) - place.read(target)) * all(factor), to);
  });
}

Kernel mse_sum_grad(const KernelSpec& spec, Workers& workers) {
  return [&workers, weight = spec.attributes.number("weight")](const Launch& launch) {
    const auto factor = static_cast<float>(2 * weight_per_item(launch, weight));
    workers.split(launch.inputs[0].shape.elements(), 1, [&](Part part) {
      write_error(input(launch, 0), input(launch, 1), part, factor, output(launch));
    });
  };
}

double plain_sum(const float* x, Range range) {
  return sum_over(range, [&](auto place) HWY_ATTR { return place.read(x); });
}

Kernel mean_sum(const KernelSpec& spec, Workers& workers) {
  return [&workers, accumulate = spec.accumulate](const Launch& launch) {
    const int64_t count = launch.inputs[0].shape.elements();
    const double sum =
        workers.sum(count, 1, [&](Range part) { return plain_sum(input(launch, 0), part); });
    write_totals(launch, accumulate, {sum, static_cast<double>(count)});
  };
}

Kernel mean_sum_grad(const KernelSpec& spec, Workers&) {
  return [weight = spec.attributes.number("weight")](const Launch& launch) {
    std::ranges::fill(launch.outputs[0].values<float>(),
                      static_cast<float>(weight_per_item(launch, weight)));
  };
}

Kernel count_labels(const KernelSpec& spec, Workers&) {
  return [accumulate = spec.accumulate](const Launch& launch) {
    const std::span labels = launch.inputs[0].values<const int64_t>();
    const int64_t ignored = std::count(labels.begin(), labels.end(), kIgnoredLabel);
    write_totals(launch, accumulate, {static_cast<double>(std::ssize(labels) - ignored)});
  };
}

Kernel count_elements(const KernelSpec& spec, Workers&) {
  return [accumulate = spec.accumulate,
          per_row = spec.attributes.number("per_row")](const Launch& launch) {
    const int64_t rows = launch.inputs.empty() ? 1 : launch.inputs[0].shape[0];
    write_totals(launch, accumulate, {per_row * static_cast<double>(rows)});
  };
}

KernelTable kernels() {
  static constexpr KernelType kKernels[] = {
      {"logit_stats", logit_stats},
      {"logit_stats_grad", logit_stats_grad},
      {"cross_entropy_sum", cross_entropy_sum},
      {"cross_entropy_sum_grad", cross_entropy_sum_grad},
      {"mse_sum", mse_sum},
      {"mse_sum_grad", mse_sum_grad},
      {"mean_sum", mean_sum},
      {"mean_sum_grad", mean_sum_grad},
      {"count_labels", count_labels},
      {"count_elements", count_elements},
  };
  return kKernels;
}

}  // namespace
}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sortie::cpu {

HWY_EXPORT(kernels);

KernelTable loss_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace sortie::cpu
#endif
