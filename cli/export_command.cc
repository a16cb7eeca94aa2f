#include "cli/export_command.h"

#include <fmt/core.h>

#include <optional>

#include "base/text.h"
#include "carrier/checkpoint/export.h"
#include "graph/passes/settings.h"
#include "launch/say.h"
#include "launch/standard_output.h"
#include "sortie/errors.h"

namespace sortie {

void run_export_command(const Invocation& asked) {
  if (asked.out.empty() && !asked.to_stdout) {
    throw InputError("export needs --out DIR, a new or empty folder for the model, or --stdout.");
  }
  std::optional<StandardOutput> output;
  if (asked.to_stdout) output.emplace().check();
  JobSource settings = apply_flags({Job(), SourceMap()}, asked.flags);
  settings.job.mutable_optimizer();  // only a job that trains may say how to save
  read_settings(settings.job, settings.map);
  const std::string path = export_checkpoint(
      {asked.job, asked.out, asked.overwrite, settings.job, output ? &output->stream() : nullptr},
      [](const std::string& text) { say("warning: " + text); });
  if (asked.quiet) return;
  say(fmt::format("exported {} to {}", printable(path),
                  asked.out.empty() ? "standard output" : printable(asked.out)));
}

}  // namespace sortie
