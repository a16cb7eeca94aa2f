#include "cli/generate.h"

#include <fmt/core.h>

#include <filesystem>

#include "base/number.h"
#include "base/temporary_folder.h"
#include "base/text.h"
#include "carrier/host/devices.h"
#include "carrier/memory/budget.h"
#include "graph/load/text_file.h"

namespace sortie {
namespace {

std::string_view trimmed(std::string_view text, std::string_view letters) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(letters)));
  return text.substr(0, text.find_last_not_of(letters) + 1);
}

// Also takes a list as Python prints it.
void read_ids(Generation::Prompt& prompt, std::string_view text) {
  text = trimmed(text, " \t\r\n");
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  for (size_t begin = 0; !text.empty() && begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    prompt.add_ids(
        parse_number<int64_t>("--prompt-ids", trimmed(text.substr(begin, end - begin), " \t\r\n")));
    begin = end + 1;
  }
}

JobSource job_for(const Invocation& asked) {
  std::error_code error;
  if (!std::filesystem::is_directory(asked.job, error)) {
    throw InputError(fmt::format("{} is not a folder. Name one that has a model's config.json.",
                                 quote(asked.job)));
  }
  if (asked.prompts.empty()) {
    throw InputError("generate needs a prompt: --prompt-ids 1,2,3 or --prompt TEXT.");
  }
  JobSource source{.map = SourceMap("generate")};
  source.job.mutable_model()->set_path(std::filesystem::absolute(asked.job));
  Generation& generation = *source.job.mutable_generation();
  for (const Invocation::Prompt& given : asked.prompts) {
    source.map.set_origin(fmt::format("generation.prompt[{}]", generation.prompt_size()),
                          given.is_text ? "--prompt" : "--prompt-ids");
    Generation::Prompt& prompt = *generation.add_prompt();
    if (!given.is_text) {
      read_ids(prompt, given.value);
    } else if (is_utf8(given.value)) {
      prompt.set_text(given.value);
    } else {
      throw InputError("--prompt: the text is not UTF-8. Give its bytes with --prompt-ids.");
    }
  }
  return apply_flags(std::move(source), asked.flags);
}

}  // namespace

void generate(const Invocation& asked, std::vector<std::string> carrier_flags,
              const Operators& operators, Launcher launcher) {
  const PreparedJob prepared = prepare_job(job_for(asked), operators);
  check_local_ranks(prepared);
  SignalWatch signals;  // first, so that the threads that CUDA starts leave signals to it
  check_local_devices(prepared.job, prepared.plan);
  check_local_memory(prepared, operators);
  if (asked.quiet) carrier_flags.emplace_back("--quiet");
  const TemporaryFolder folder;
  launcher(prepared, folder.write("job.pbtxt", job_to_text(prepared.job)), carrier_flags, signals);
}

}  // namespace sortie
