// The kernels of one device, which makes each with a `Context` of its own.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/schema.h"

namespace sortie {

template <typename Context>
class KernelLibrary {
 public:
  struct Type {
    std::string_view name;
    Kernel (*make)(const KernelSpec& checked_spec, Context& context);
  };

  // Throws unless there is one type for each schema, and no other.
  KernelLibrary(std::initializer_list<std::span<const Type>> families) {
    for (const auto family : families) types_.insert(types_.end(), family.begin(), family.end());
    for (const Type& type : types_) schema_of(type.name);
    for (const KernelSchema& schema : kernel_schemas()) {
      if (std::ranges::count(types_, schema.name, &Type::name) == 1) continue;
      throw std::logic_error("each device needs one kernel for " + std::string(schema.name));
    }
  }

  Kernel make(const KernelSpec& spec, Context& context) const {
    const KernelSpec complete = checked(spec);
    return std::ranges::find(types_, spec.type, &Type::name)->make(complete, context);
  }

 private:
  std::vector<Type> types_;
};

}  // namespace sortie
