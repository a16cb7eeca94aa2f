#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/random.h"
#include "base/text.h"
#include "runtime/io/weights.h"
#include "sortie/errors.h"
#include "sortie/job.pb.h"

namespace sortie {
namespace {

// These take the top 52 bits, and give neither end of their range.
double between_0_and_1(uint64_t bits) {
  return (static_cast<double>(static_cast<int64_t>(bits >> 12U)) + 0.5) * 0x1p-52;
}

double around_0(uint64_t bits) {
  return 2 * between_0_and_1(bits) - 1;
}

// Marsaglia and Tsang, "The ziggurat method for generating random variables". The bell curve is
// covered by layers of equal area, and 98.5% of draws need just one product and one comparison.
class Ziggurat {
 public:
  Ziggurat() {
    widths_[0] = kLayerArea / bell(kTailStart);
    widths_[1] = kTailStart;
    for (size_t i = 2; i < kLayers; ++i) {
      widths_[i] = std::sqrt(-2 * std::log(kLayerArea / widths_[i - 1] + bell(widths_[i - 1])));
    }
  }

  // A standard normal number. Any further bits that it needs derive from `bits`.
  double draw(uint64_t bits) const {
    for (;; bits = random_bits(bits, 0)) {
      const size_t layer = bits % kLayers;
      const double x = around_0(bits) * widths_[layer];
      if (std::abs(x) < widths_[layer + 1]) return x;
      if (layer == 0) return std::copysign(tail(bits), x);
      const double height = std::lerp(bell(widths_[layer]), bell(widths_[layer + 1]),
                                      between_0_and_1(random_bits(bits, 1)));
      if (height < bell(x)) return x;
    }
  }

 private:
  static constexpr size_t kLayers = 256;
  static constexpr double kTailStart = 3.6541528853610088;
  static constexpr double kLayerArea = 0.00492867323399;

  static double bell(double x) { return std::exp(-x * x / 2); }

  static double tail(uint64_t key) {
    for (uint64_t counter = 0;; counter += 2) {
      const double x = -std::log(between_0_and_1(random_bits(key, counter))) / kTailStart;
      const double y = -std::log(between_0_and_1(random_bits(key, counter + 1)));
      if (2 * y > x * x) return kTailStart + x;
    }
  }

  std::array<double, kLayers + 1> widths_{};  // from the base up; the peak's is 0
};

template <typename Draw>
void fill(uint64_t key, const Region& region, float* out, Draw draw) {
  for (int64_t done = 0; done < region.elements;) {
    const Range run = region.run_at(done);
    for (int64_t i = run.begin; i < run.end(); ++i) {
      out[done++] = static_cast<float>(draw(random_bits(key, i)));
    }
  }
}

}  // namespace

void initialize_weights(const Init& init, uint64_t seed, const std::string& name,
                        const Region& region, float* out) {
  const uint64_t key = random_key(random_key(seed, "weights"), name);
  if (init.has_constant()) {
    std::fill_n(out, region.elements, static_cast<float>(init.constant()));
  } else if (init.has_uniform()) {
    fill(key, region, out,
         [bound = init.uniform()](uint64_t bits) { return bound * around_0(bits); });
  } else if (init.has_normal()) {
    static const Ziggurat kNormal;
    fill(key, region, out,
         [deviation = init.normal()](uint64_t bits) { return deviation * kNormal.draw(bits); });
  } else {
    throw InputError(
        fmt::format("parameter {} has no stored weights and no init. Add init {{ normal: 0.02 }}.",
                    quote(name)));
  }
}

}  // namespace sortie
