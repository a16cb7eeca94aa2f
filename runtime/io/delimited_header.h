// Which columns of delimited text a header gives to which name.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/shard.h"

namespace sortie {

bool same_name(std::string_view a, std::string_view b);  // in any case

class DelimitedHeader {
 public:
  DelimitedHeader() = default;
  explicit DelimitedHeader(const std::vector<std::string_view>& cells);

  int64_t size() const { return std::ssize(names_); }

  // The column of that name, and the nameless ones after it. They are then no longer free.
  std::optional<Range> claim(std::string_view name);
  bool is_free(int64_t cell) const { return cell >= size() || !claimed_[cell]; }

  // Free columns such as w1, w2, w3, if there is just one such series.
  std::optional<Range> series() const;
  // The free columns, or else the one after the last. Throws InputError if they lie apart.
  Range rest(std::string_view input) const;

 private:
  std::vector<std::string> names_;
  std::vector<bool> claimed_;
};

}  // namespace sortie
