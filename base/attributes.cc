#include <fmt/core.h>

#include "base/text.h"
#include "sortie/errors.h"
#include "sortie/operator.h"

namespace sortie {
namespace {

template <typename T>
T read(const Attributes::Map& entries, std::string_view name, std::string_view form) {
  const auto entry = entries.find(name);
  if (entry != entries.end()) {
    if (const T* value = std::get_if<T>(&entry->second)) return *value;
  }
  throw InputError(fmt::format("attribute {0} {1}. Write attr {{ name: {0} {2} }}", quote(name),
                               entry == entries.end() ? "is missing" : "has the wrong type", form));
}

}  // namespace

double Attributes::number(std::string_view name) const {
  const auto entry = entries_.find(name);
  if (entry != entries_.end() && std::holds_alternative<int64_t>(entry->second)) {
    return static_cast<double>(integer(name));
  }
  return read<double>(entries_, name, "f: NUMBER");
}

double Attributes::number(std::string_view name, double fallback) const {
  return entries_.contains(name) ? number(name) : fallback;
}

int64_t Attributes::integer(std::string_view name) const {
  return read<int64_t>(entries_, name, "i: INTEGER");
}

int64_t Attributes::integer(std::string_view name, int64_t fallback) const {
  return entries_.contains(name) ? integer(name) : fallback;
}

std::string Attributes::text(std::string_view name) const {
  return read<std::string>(entries_, name, "s: \"TEXT\"");
}

std::string Attributes::text(std::string_view name, std::string_view fallback) const {
  return entries_.contains(name) ? text(name) : std::string(fallback);
}

bool Attributes::flag(std::string_view name, bool fallback) const {
  return entries_.contains(name) ? read<bool>(entries_, name, "b: true") : fallback;
}

}  // namespace sortie
