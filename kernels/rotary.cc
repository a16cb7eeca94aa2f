// Every step rounds to F32 where transformers does. A model has learned those angles, and at late
// positions one unit in a frequency's last place is a visible turn.
#include "kernels/rotary.h"

#include <cmath>
#include <numbers>

namespace sortie {
namespace {

// Waves that are short next to the original context stay, long ones are stretched by `factor`,
// and those between are a blend.
float scaled_like_llama3(float frequency, float factor, const Attributes& attributes) {
  const double context = attributes.number("original_positions");
  const double low = attributes.number("low_freq_factor");
  const double high = attributes.number("high_freq_factor");
  const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
  if (wavelength < static_cast<float>(context / high)) return frequency;
  if (wavelength > static_cast<float>(context / low) || high == low) return frequency / factor;
  const float turns = 1 / wavelength * static_cast<float>(context);
  const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
  return (1 - kept) * frequency / factor + kept * frequency;
}

}  // namespace

std::vector<float> rotary_frequencies(const Attributes& attributes) {
  const int64_t pairs = attributes.integer("head_dim") / 2;
  const double theta = static_cast<float>(attributes.number("theta"));
  const auto factor = static_cast<float>(attributes.number("factor"));
  const bool llama3 = attributes.number("original_positions") > 0;
  const float direction = attributes.flag("inverse") ? -1 : 1;
  std::vector<float> frequencies(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double exponent = static_cast<float>(pair) / static_cast<float>(pairs);
    const float plain = 1 / static_cast<float>(std::pow(theta, exponent));
    frequencies[pair] =
        direction * (llama3 ? scaled_like_llama3(plain, factor, attributes) : plain / factor);
  }
  return frequencies;
}

}  // namespace sortie
