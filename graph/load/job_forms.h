// What the readers of a job's forms share. `path` is for errors and the SourceMap.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "graph/load/job_loader.h"

namespace sortie {

enum class Syntax { kText, kJson };

// Both throw InputError.
JobSource read_written_job(std::string_view text, Syntax syntax, const std::string& path);
JobSource read_binary_job(const std::string& bytes, const std::string& path);

// A job within the limit on files could still take gigabytes once it is parsed: an empty task is
// two bytes in binary form. So each reader counts what it is about to store.
struct JobSize {
  static constexpr int64_t kMostObjects = 1 << 20;
  static constexpr int64_t kMostNumbers = 1 << 23;

  int64_t objects = 0;  // messages and strings
  int64_t numbers = 0;

  bool is_too_large() const { return objects > kMostObjects || numbers > kMostNumbers; }
  static std::string refusal();
};

// Why a job of this version cannot be read; empty if it can.
std::string version_problem(int64_t version);

}  // namespace sortie
