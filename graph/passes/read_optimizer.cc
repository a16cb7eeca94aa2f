#include <fmt/core.h>
#include <fnmatch.h>

#include "base/text.h"
#include "graph/passes/build.h"
#include "sortie/job.pb.h"

namespace sortie {
namespace {

// A run of whole dot-separated parts of the name, or a glob over all of it.
bool matches_closely(const std::string& pattern, const std::string& name) {
  return ('.' + name + '.').find('.' + pattern + '.') != std::string::npos ||
         fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool is_within(const std::string& pattern, const std::string& name) {
  return !pattern.empty() && name.find(pattern) != std::string::npos;
}

// Any substring serves only if nothing matches closely: else "h.1" would take in "h.10".
void apply_group(const Group& group, const std::string& pattern, const std::string& field,
                 ir::Program& program, const SourceMap& map) {
  std::vector<std::string> names;
  for (const ir::Param& param : program.params) names.push_back(program.values[param.value].name);
  for (const auto matches : {matches_closely, is_within}) {
    bool matched = false;
    for (size_t i = 0; i < names.size(); ++i) {
      if (!matches(pattern, names[i])) continue;
      ir::Param& param = program.params[i];
      if (group.has_lr_scale()) param.lr_scale = group.lr_scale();
      if (group.has_weight_decay()) param.weight_decay = group.weight_decay();
      if (group.has_frozen()) param.frozen = group.frozen();
      matched = true;
    }
    if (matched) return;
  }
  map.fail(field,
           fmt::format("{} matches no parameter. Give part of a name, such as \"bias\", or a "
                       "glob, such as \"*.ln_*\".{}",
                       quote(pattern), suggest(pattern, names)));
}

}  // namespace

// Completes the optimizer, and applies its weight decay and its groups to the parameters.
void read_optimizer(Build& build) {
  if (!build.job.has_optimizer()) return;
  ir::Program& program = build.program;
  const SourceMap& map = build.map;
  const Optimizer& optimizer = *build.plan.mutable_optimizer() = complete_optimizer(build.job, map);
  program.fetches.clear();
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
