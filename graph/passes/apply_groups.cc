#include <fmt/core.h>
#include <fnmatch.h>

#include "base/text.h"
#include "graph/passes/program_passes.h"
#include "sortie/job.pb.h"

namespace sortie {
namespace {

// A pattern is a run of whole dot-separated parts of the name, or a glob over all of it. Plain
// substrings would let "h.1" take in "h.10".
bool matches(const std::string& pattern, const std::string& name) {
  const std::string parts =
      (pattern.starts_with('.') ? "" : ".") + pattern + (pattern.ends_with('.') ? "" : ".");
  return ('.' + name + '.').find(parts) != std::string::npos ||
         fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

void apply_group(const Group& group, const std::string& pattern, const std::string& field,
                 ir::Program& program, const SourceMap& map) {
  std::vector<std::string> others;
  for (ir::Param& param : program.params) {
    const std::string& name = program.values[param.value].name;
    if (!matches(pattern, name)) {
      others.push_back(name);
      continue;
    }
    if (group.has_lr_scale()) param.lr_scale = group.lr_scale();
    if (group.has_weight_decay()) param.weight_decay = group.weight_decay();
    if (group.has_frozen()) param.frozen = group.frozen();
  }
  if (others.size() < program.params.size()) return;
  map.fail(field, fmt::format("{} matches no parameter. Give whole parts of a name, such as "
                              "\"bias\", or a glob, such as \"*.ln_*\".{}",
                              quote(pattern), suggest(pattern, others)));
}

}  // namespace

void apply_groups(ir::Program& program, const Optimizer& optimizer, const SourceMap& map) {
  for (ir::Param& param : program.params) param.weight_decay = optimizer.weight_decay();
  for (int i = 0; i < optimizer.group_size(); ++i) {
    const Group& group = optimizer.group(i);
    const std::string field = fmt::format("optimizer.group[{}]", i);
    if (group.match().empty()) map.fail(field, "this group needs a `match`.");
    for (int j = 0; j < group.match_size(); ++j) {
      apply_group(group, group.match(j), fmt::format("{}.match[{}]", field, j), program, map);
    }
  }
}

}  // namespace sortie
