#include "carrier/output/metrics.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iterator>

namespace sortie {

void format_metrics(const StepMetrics& metrics, std::string& line) {
  line.clear();
  const auto out = std::back_inserter(line);
  const auto add = [&](std::string_view name, std::optional<double> value) {
    if (!value) return;
    if (std::isfinite(*value)) {
      fmt::format_to(out, ", \"{}\": {}", name, *value);
    } else {
      fmt::format_to(out, ", \"{}\": null", name);
    }
  };
  fmt::format_to(out, "{{\"step\": {}", metrics.step);
  add("loss", metrics.loss);
  add("grad_norm", metrics.grad_norm);
  add("lr", metrics.lr);
  add("validation_loss", metrics.validation_loss);
  add("step_ms", metrics.step_ms);
  if (metrics.tokens && metrics.step_ms > 0) {
    add("tokens_per_s", static_cast<double>(*metrics.tokens) * 1000 / metrics.step_ms);
  }
  line += "}\n";
}

int64_t metrics_bytes_through(const std::string& path, int64_t step) {
  std::ifstream file(path, std::ios::binary);
  int64_t bytes = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); bytes += std::ssize(line) + 1) {
    const size_t digits = line.find_first_of("0123456789");  // the step comes first
    if (digits == std::string::npos || std::strtoll(&line[digits], nullptr, 10) > step) break;
  }
  return bytes;
}

}  // namespace sortie
