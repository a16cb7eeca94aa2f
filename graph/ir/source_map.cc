#include "graph/ir/source_map.h"

#include <fmt/core.h>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {

void SourceMap::set_line(const std::string& field, int line) {
  places_[field] = fmt::format("{}:{}", printable(file_), line);
}

void SourceMap::set_origin(const std::string& field, std::string origin) {
  std::erase_if(places_, [&](const auto& place) {
    return place.first.starts_with(field + '.') || place.first.starts_with(field + '[');
  });
  places_[field] = std::move(origin);
}

std::string SourceMap::where(const std::string& field) const {
  for (std::string path = field; !path.empty();) {
    if (const auto place = places_.find(path); place != places_.end()) return place->second;
    const size_t cut = path.find_last_of(".[");
    path.resize(cut == std::string::npos ? 0 : cut);
  }
  return field.empty() ? printable(file_) : fmt::format("{}: {}", printable(file_), field);
}

void SourceMap::fail(const std::string& field, const std::string& message) const {
  throw InputError(fmt::format("{}: {}", where(field), message));
}

}  // namespace sortie
