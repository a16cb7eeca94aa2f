// The only file that includes CLI11, which is slow to compile.
#include "cli/command_line.h"

#include <fmt/core.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <array>
#include <utility>

#include "base/number.h"
#include "base/text.h"
#include "cli/completion.h"
#include "launch/script_launcher.h"

namespace sortie {
namespace {

struct CommandEntry {
  Command command;
  const char* name;
  const char* help;
};

constexpr auto kCommands = std::to_array<CommandEntry>({
    {Command::kRun, "run", "Start one process per rank, here or on --hosts, and supervise them"},
    {Command::kCarrier, "carrier", "Run one rank"},
    {Command::kCheck, "check", "Validate, plan and verify a job; run nothing"},
    {Command::kGraph, "graph", "Print the runtime graph"},
    {Command::kVerify, "verify", "Run a job on its mesh and on one rank, and compare the results"},
    {Command::kGenerate, "generate", "Continue prompts with a Hugging Face model"},
    {Command::kExport, "export", "Turn a checkpoint into a whole model"},
    {Command::kSimulate, "simulate", "Draw a schedule, and give its makespan, bubble and memory"},
    {Command::kPlan, "plan", "Find the fastest mesh, split and schedule for a number of ranks"},
    {Command::kReport, "report", "Write a page about a run: its loss, and where the time went"},
    {Command::kDoctor, "doctor", "Describe this host, and test its devices and transports"},
    {Command::kPrint, "completion", "Print a script with which a shell completes these commands"},
});

constexpr size_t kHelpColumn = 32;

// Values arrive as text: CLI11 would read 010 as octal, and its errors do not say what to try.
CLI::Option* add_value(CLI::App& app, const std::string& name, const std::string& value_name,
                       const std::string& help,
                       const std::function<void(const std::string&)>& take) {
  return app.add_option_function<std::string>(name, take, help)->type_name(value_name)->take_last();
}

void add_run_options(CLI::App& app, Invocation& asked) {
  add_value(app, "--out", "DIR", "A new or empty folder for the results", [&](const auto& text) {
    if (text.empty() || text.starts_with("--")) {
      throw InputError(fmt::format("--out: expected a folder, found {}.", quote(text)));
    }
    asked.to_stdout |= text == "-";
    asked.no_save |= text == "-";
    asked.out = text == "-" ? "" : text;
  });
  app.add_flag_callback(
      "--stdout", [&] { asked.to_stdout = true; },
      "Write the weights to standard output; with --out -, only there");
  app.add_flag_callback(
      "--overwrite", [&] { asked.overwrite = true; }, "Replace earlier results in --out");
  app.add_flag_callback(
      "--quiet", [&] { asked.quiet = true; }, "Show no progress");
}

void add_plan_options(CLI::App& app, PlanOptions& asked) {
  const auto add_file = [&](const std::string& name, const std::string& help, std::string& path) {
    add_value(app, name, "FILE", help, [name, &path](const auto& text) {
      if (text.empty() || text.starts_with("--")) {
        throw InputError(fmt::format("{}: expected a file, found {}.", name, quote(text)));
      }
      path = text;
    });
  };
  add_value(app, "--ranks", "N", "How many ranks the job gets", [&](const auto& text) {
    asked.ranks = parse_number<int>("--ranks", text);
  })->required();
  add_value(app, "--top", "K", fmt::format("How many layouts to print; default {}", asked.top),
            [&](const auto& text) { asked.top = parse_number<int>("--top", text); });
  add_value(app, "--rounds", "N", fmt::format("How often to measure; default {}", asked.rounds),
            [&](const auto& text) { asked.rounds = parse_number<int>("--rounds", text); });
  add_file("--costs", "Read the costs of tasks and links instead of measuring them", asked.costs);
  add_file("--save-costs", "Write them to a new file", asked.save_costs);
  app.add_flag_callback(
      "--json", [&] { asked.json = true; }, "Print JSON");
}

void add_report_options(CLI::App& app, Invocation& asked) {
  add_value(app, "OUT", "", "A run's output folder", [&](const auto& text) {
    asked.job = text;
  })->required();
  add_value(app, "--out", "PAGE.html", "Where the page goes; default: OUT/report.html",
            [&](const auto& text) { asked.out = text; });
}

void add_own_options(CLI::App& app, Command command, Invocation& asked) {
  if (command == Command::kCarrier) {
    add_value(app, "--rank", "R", "This process's rank; default: its launcher's",
              [&](const auto& text) { asked.rank = parse_number<int>("--rank", text); });
    add_value(app, "--master", "HOST:PORT",
              "Rank 0's address; default: its launcher's, or the job's",
              [&](const auto& text) { asked.master = text; });
  }
  if (command == Command::kRun || command == Command::kCarrier) {
    add_run_options(app, asked);
    app.add_flag_callback(
        "--resume", [&] { asked.resume = true; }, "Go on from the newest checkpoint in --out");
    app.add_flag_callback(
        "--no-save", [&] { asked.no_save = true; }, "Keep nothing; default: a new folder in out/");
  }
  if (command == Command::kGraph) {
    add_value(app, "--format", "NAME", "text (the default), dot or json",
              [&](const auto& text) { asked.format = text; });
  }
  if (command == Command::kSimulate) {
    add_value(app, "--costs", "F,I,W,LINK",
              "Of a rank's whole share; default: the job's, or 1,1,1,0",
              [&](const auto& text) { asked.costs = text; });
    add_value(app, "--format", "NAME", "text (the default), svg, csv or json",
              [&](const auto& text) { asked.format = text; });
    app.add_flag_callback(
        "--json", [&] { asked.format = "json"; }, "The same as --format json");
  }
  if (command == Command::kPlan) add_plan_options(app, asked.plan);
  if (command == Command::kVerify) {
    const std::string help =
        fmt::format("The relative difference that counts as rounding; default {}", asked.tolerance);
    add_value(app, "--tolerance", "X", help, [&](const auto& text) {
      asked.tolerance = parse_number<double>("--tolerance", text);
      if (asked.tolerance < 0)
        throw InputError("--tolerance: must be 0 or more, not " + text + '.');
    });
  }
}

void add_job_flag(CLI::App& app, const JobFlag& flag, const char* group, Invocation& asked) {
  const auto take = [&asked, &flag](const std::string& text) { asked.flags[flag.name] = text; };
  CLI::Option* const option = *flag.value_name != '\0'
                                  ? add_value(app, flag.name, flag.value_name, flag.help, take)
                                  : app.add_flag(flag.name, flag.help)->each(take);
  option->group(group);
}

void add_export_options(CLI::App& app, Invocation& asked) {
  add_value(app, "CHECKPOINT", "", "Its folder, or a run's --out for the newest",
            [&](const auto& text) { asked.job = text; })
      ->required();
  add_run_options(app, asked);
  for (const JobFlag& flag : job_flags()) {
    if (std::string_view(flag.field).starts_with("save_"))
      add_job_flag(app, flag, "Options", asked);
  }
}

void add_generate_options(CLI::App& app, Invocation& asked) {
  add_value(app, "FOLDER", "", "With the model's config.json and weights", [&](const auto& text) {
    asked.job = text;
  })->required();
  // Each is taken as it comes, so that the two kinds keep their order.
  add_value(app, "--prompt-ids", "IDS", "As in 1,2,3; repeat it for more prompts",
            [&](const auto& text) {
              asked.prompts.push_back({text, false});
            })
      ->trigger_on_parse();
  add_value(app, "--prompt", "TEXT", "For a model whose tokens are bytes", [&](const auto& text) {
    asked.prompts.push_back({text, true});
  })->trigger_on_parse();
  app.add_flag_callback(
      "--quiet", [&] { asked.quiet = true; }, "Show only warnings and errors");
  constexpr std::array kOfRunsOnly{"steps", "save_", "trace", "checkpoint.", "cluster."};
  for (const JobFlag& flag : job_flags()) {
    const auto is = [&](const char* prefix) {
      return std::string_view(flag.field).starts_with(prefix);
    };
    if (std::ranges::any_of(kOfRunsOnly, is)) continue;
    add_job_flag(app, flag, is("generation.") ? "Options" : "Flags for the mesh and its ranks",
                 asked);
  }
}

void add_verbosity(CLI::App& app, Invocation& asked) {
  add_value(app, "--v", "LEVEL", "3 traces the derivation, and every message, firing and wait",
            [&](const auto& text) { asked.verbosity = parse_number<int>("--v", text); });
}

std::vector<CommandSynopsis> synopses_of(const CLI::App& app) {
  std::vector<CommandSynopsis> commands;
  for (const CommandEntry& entry : kCommands) {
    CommandSynopsis command{.name = entry.name, .help = entry.help};
    for (const CLI::Option* option : app.get_subcommand(entry.name)->get_options()) {
      FlagSynopsis& flag = option->nonpositional() ? command.flags.emplace_back() : command.operand;
      flag.name = option->get_name();
      if (option->get_items_expected_max() > 0) flag.value_name = option->get_type_name();
      flag.help = option->get_description();
    }
    commands.push_back(std::move(command));
  }
  return commands;
}

void add_command(CLI::App& parent, const CommandEntry& entry, Invocation& asked) {
  CLI::App& app = *parent.add_subcommand(entry.name, entry.help);
  app.footer("");
  if (entry.command == Command::kDoctor) return;
  if (entry.command == Command::kPrint) {
    add_value(app, "SHELL", "", "bash, zsh or fish", [&](const auto& text) {
      asked.text = completion_script(text, parent.get_name(), synopses_of(parent));
    })->required();
    return;
  }
  if (entry.command == Command::kReport) return add_report_options(app, asked);
  if (entry.command == Command::kExport) return add_export_options(app, asked);
  if (entry.command == Command::kGenerate) {
    add_verbosity(app, asked);
    return add_generate_options(app, asked);
  }
  std::string job_help = "A sortie.Job in text, JSON or binary form";
  if (entry.command == Command::kRun) job_help += "; or SCRIPT.py, with its own arguments after it";
  add_value(app, "JOB", "", job_help, [&](const auto& text) {
    asked.job = text;
  })->required(entry.command != Command::kSimulate);
  add_own_options(app, entry.command, asked);
  add_verbosity(app, asked);
  for (const JobFlag& flag : job_flags()) {
    if (std::string_view(flag.field).starts_with("generation.")) continue;
    add_job_flag(app, flag, "Flags that override the job", asked);
  }
}

std::vector<std::string> command_names() {
  std::vector<std::string> names(kCommands.size());
  std::ranges::transform(kCommands, names.begin(), &CommandEntry::name);
  return names;
}

[[noreturn]] void refuse_word(const CLI::App& app, const CLI::App& command,
                              const std::string& word) {
  if (!word.starts_with('-')) {
    const char* const jobs = command.get_option_no_throw("JOB") != nullptr ? "one job"
                             : command.get_name() == "export"              ? "one checkpoint"
                             : command.get_name() == "generate"            ? "one folder"
                             : command.get_name() == "completion"          ? "one shell"
                                                                           : "no job";
    throw InputError(fmt::format("{} takes {}, but {} follows it. See `{} {} --help`.",
                                 command.get_name(), jobs, quote(word), app.get_name(),
                                 command.get_name()));
  }
  const std::string flag = word.substr(0, word.find('='));
  std::vector<std::string> takers;
  for (const std::string& name : command_names()) {
    if (app.get_subcommand(name)->get_option_no_throw(flag) != nullptr) takers.push_back(name);
  }
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    if (option->nonpositional()) flags.push_back(option->get_name());
  }
  throw InputError(fmt::format(
      "{} has no flag {}.{}", command.get_name(), quote(flag),
      takers.empty() ? suggest(flag, flags) : " It belongs to " + join(takers, " and ") + '.'));
}

// The first word, unless it asks for help or the version.
const CommandEntry* find_command(const CLI::App& app, int argc, const char* const* argv) {
  if (argc < 2) throw InputError("name a command.\n\n" + app.help());
  const std::string word = argv[1];
  if (app.get_option_no_throw(word) != nullptr) return nullptr;
  for (const CommandEntry& entry : kCommands) {
    if (word == entry.name) return &entry;
  }
  throw InputError(fmt::format("{} is not a command, and the command comes first.{}", quote(word),
                               suggest(word, command_names())));
}

}  // namespace

Invocation parse_command_line(int argc, const char* const* argv) {
  const std::string path = argc > 0 ? argv[0] : "sortie";
  CLI::App app("Sortie runs a task graph on a dp x pp x mp mesh of processes.",
               printable(path.substr(path.rfind('/') + 1)));
  app.set_version_flag("--version", "sortie " SORTIE_VERSION);
  app.footer(
      fmt::format("`{} SUBCOMMAND --help` lists its flags. The exit status is 0 for success, "
                  "2 for bad input,\n1 for a failed run and 75 for one that a signal stopped.",
                  app.get_name()));
  app.get_formatter()->column_width(kHelpColumn);
  app.allow_extras()->require_subcommand(0, 1);
  Invocation asked;
  for (const CommandEntry& entry : kCommands) add_command(app, entry, asked);

  const CommandEntry* const entry = find_command(app, argc, argv);
  if (entry != nullptr && entry->command == Command::kRun) {
    const auto* const script = std::find_if(argv + 2, argv + argc, is_script);
    if (script != argv + argc) asked.script_arguments.assign(script + 1, argv + argc);
    argc -= static_cast<int>(asked.script_arguments.size());
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.text = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return {.text = version.what()};
  } catch (const CLI::ArgumentMismatch&) {
    throw InputError(fmt::format("{}: a value must follow.", printable(argv[argc - 1])));
  } catch (const CLI::ParseError& error) {
    throw InputError(fmt::format("{}. See `{} {} --help`.", printable(error.what()), app.get_name(),
                                 printable(argv[1])));
  }
  for (const std::string& word : app.remaining(true)) {
    if (word != "--") refuse_word(app, *app.get_subcommand(entry->name), word);
  }
  asked.command = entry->command;
  const CLI::Option* const no_save =
      app.get_subcommand(entry->name)->get_option_no_throw("--no-save");
  if (no_save != nullptr && no_save->count() > 0 && !asked.out.empty()) {
    throw InputError("--no-save keeps nothing, and --out names a folder. Leave one of them out.");
  }
  return asked;
}

}  // namespace sortie
