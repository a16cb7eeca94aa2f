#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>

namespace sortie {

// Percentiles within about 2%, in memory that does not grow with the number of samples.
class Histogram {
 public:
  void add(int64_t value) {
    const auto positive = static_cast<double>(std::max<int64_t>(value, 1));
    ++counts_[std::lround(kBinsPerOctave * std::log2(positive))];
    ++samples_;
  }

  int64_t samples() const { return samples_; }

  // The least value that `share` of the samples do not exceed; 0 if there are none.
  double percentile(double share) const {
    int64_t seen = 0;
    for (const auto& [bin, count] : counts_) {
      seen += count;
      if (static_cast<double>(seen) >= share * static_cast<double>(samples_)) {
        return std::exp2(static_cast<double>(bin) / kBinsPerOctave);
      }
    }
    return 0;
  }

 private:
  static constexpr double kBinsPerOctave = 16;

  std::map<int64_t, int64_t> counts_;
  int64_t samples_ = 0;
};

}  // namespace sortie
