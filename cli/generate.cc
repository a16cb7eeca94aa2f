#include "cli/generate.h"

#include <fmt/core.h>

#include <filesystem>

#include "base/csv.h"
#include "base/temporary_folder.h"
#include "base/text.h"
#include "carrier/host/devices.h"
#include "carrier/job/memory_budget.h"
#include "graph/load/text_file.h"

namespace sortie {
namespace {

// Also takes a list as Python prints it.
void read_ids(Generation::Prompt& prompt, std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  if (text.empty()) return;
  for (const std::string& id : split_at(',', text)) {
    prompt.add_ids(parse_number<int64_t>("--prompt-ids", trimmed(id)));
  }
}

JobSource job_for(const CommandLine& line) {
  std::error_code error;
  if (!std::filesystem::is_directory(line.operand, error)) {
    throw InputError(fmt::format("{} is not a folder. Name one that has a model's config.json.",
                                 quote(line.operand)));
  }
  if (!line.flags.contains("--prompt") && !line.flags.contains("--prompt-ids")) {
    throw InputError("generate needs a prompt: --prompt-ids 1,2,3 or --prompt TEXT.");
  }
  JobSource source{.map = SourceMap("generate")};
  source.job.mutable_model()->set_path(std::filesystem::absolute(line.operand));
  Generation& generation = *source.job.mutable_generation();
  for (const auto& [flag, value] : line.values) {
    if (!flag.starts_with("--prompt")) continue;
    source.map.set_origin(fmt::format("generation.prompt[{}]", generation.prompt_size()), flag);
    Generation::Prompt& prompt = *generation.add_prompt();
    if (flag == "--prompt-ids") {
      read_ids(prompt, value);
    } else if (is_utf8(value)) {
      prompt.set_text(value);
    } else {
      throw InputError("--prompt: the text is not UTF-8. Give its bytes with --prompt-ids.");
    }
  }
  return apply_flags(std::move(source), line.flags);
}

}  // namespace

Flags generate_flags() {
  return {{"--prompt-ids", "IDS", "As in 1,2,3; repeat it for more prompts"},
          {"--prompt", "TEXT", "For a model whose tokens are bytes"},
          {"--quiet", "", "Show only warnings and errors"}};
}

void generate(const RunRequest& request, const CommandLine& line, const Operators& operators,
              const Launcher& launcher) {
  const PreparedJob prepared = prepare_job(job_for(line), operators);
  check_local_ranks(prepared);
  SignalWatch signals;  // first, so that the threads that CUDA starts leave signals to it
  check_local_devices(prepared.job, prepared.plan);
  check_local_memory(prepared, operators);
  const TemporaryFolder folder;
  launcher(prepared,
           {.job = folder.write("job.pbtxt", job_to_text(prepared.job)),
            .quiet = request.quiet,
            .verbosity = request.verbosity},
           signals);
}

}  // namespace sortie
