#include "cli/completion.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <sstream>
#include <string_view>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Commands = std::span<const Command>;

Flags flags_of(const Command& command) {
  return Flags{{"--help", "", "Print this help message and exit"}} + command.options +
         command.overrides;
}

// What may stand as a value. With neither words nor files, nothing is offered.
struct Values {
  std::vector<std::string> words;
  bool files = false;
};

// A value called NAME has its choices in the help: "Of products: fp32, tf32 (the default) or bf16".
Values values_of(const Flag& flag) {
  const std::string_view value_name = flag.value_name;
  const std::string help = flag.help;
  if (value_name != "NAME") {
    const auto starts = [&](const char* name) { return value_name.starts_with(name); };
    return {.files = starts("FILE") || starts("DIR") || starts("PAGE")};
  }
  Values values;
  if (help.find(" or ") == std::string::npos) return values;
  const size_t colon = help.find(':');
  std::istringstream words(help.substr(colon == std::string::npos ? 0 : colon + 1));
  bool is_choice = true;
  for (std::string word; words >> word;) {
    const bool choice_follows = word == "or" || word.ends_with(',');
    if (word.ends_with(',')) word.pop_back();
    if (is_choice && word.starts_with("FILE")) {
      values.files = true;
    } else if (is_choice && word != "or") {
      values.words.push_back(word);
    }
    is_choice = choice_follows;
  }
  return values;
}

// An operand is a path, unless it has choices.
Values operand_values(const Command& command) {
  const std::string_view name = command.operand.name;
  if (name.empty()) return {};
  if (name != "SHELL") return {.files = true};
  return values_of({.value_name = "NAME", .help = command.operand.help});
}

std::string escaped(std::string_view text, std::string_view special) {
  std::string result;
  for (const char letter : text) {
    if (special.find(letter) != std::string_view::npos) result += '\\';
    result += letter;
  }
  return result;
}

// One word for bash and zsh.
std::string single_quoted(std::string_view text) {
  std::string result = "'";
  for (const char letter : text) result += letter == '\'' ? "'\\''" : std::string(1, letter);
  return result + '\'';
}

std::string bash_offer(const Values& values) {
  return fmt::format("words='{}' files={}", join(values.words, " "), values.files ? "yes" : "");
}

std::string bash_script(const std::string& program, Commands commands) {
  std::string cases;
  for (const Command& command : commands) {
    for (const Flag& flag : flags_of(command)) {
      if (flag.is_switch()) continue;
      cases +=
          fmt::format("    {}:{}:*) {} ;;\n", command.name, flag.name, bash_offer(values_of(flag)));
    }
    cases +=
        fmt::format("    {0}:*:-*) words='{1}' ;;\n    {0}:*) {2} ;;\n", command.name,
                    join(names_in(flags_of(command)), " "), bash_offer(operand_values(command)));
  }
  return fmt::format(R"script(_{0}() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}} words= files=
  # --flag=value arrives as three words.
  if [[ $word == = ]]; then word=; elif [[ $before == = ]]; then before=${{COMP_WORDS[COMP_CWORD - 2]}}; fi
  local command=${{COMP_WORDS[1]}}
  ((COMP_CWORD > 1)) || command=
  case $command:$before:$word in
    :*) words='{1} --help --version' ;;
{2}  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
  # With no word to offer, readline completes a path, and quotes it.
  [[ -z $files ]] || compopt -o default 2>/dev/null
  return 0
}}
complete -F _{0} {0}
)script",
                     program, join(names_in(commands), " "), cases);
}

std::string zsh_action(const Values& values) {
  const std::string words = join(values.words, " ");
  if (words.empty()) return values.files ? "_files" : " ";
  return values.files ? fmt::format("{{compadd {}; _files}}", words) : fmt::format("({})", words);
}

std::string zsh_script(const std::string& program, Commands commands) {
  std::string names;
  std::string cases;
  for (const Command& command : commands) {
    names +=
        fmt::format("    {}\n", single_quoted(fmt::format("{}:{}", command.name, command.help)));
    cases += fmt::format("    {}) _arguments", command.name);
    for (const Flag& flag : flags_of(command)) {
      const std::string help = escaped(flag.help, "[]:\\");
      const std::string spec = flag.is_switch() ? fmt::format("{}[{}]", flag.name, help)
                                                : fmt::format("*{}=[{}]:{}:{}", flag.name, help,
                                                              escaped(flag.value_name, ":"),
                                                              zsh_action(values_of(flag)));
      cases += fmt::format(" \\\n      {}", single_quoted(spec));
    }
    if (*command.operand.name != '\0') {
      cases += fmt::format(" \\\n      '*:{}:{}'", command.operand.name,
                           zsh_action(operand_values(command)));
    }
    cases += " ;;\n";
  }
  return fmt::format(R"script(#compdef {0}
_{0}() {{
  local -a subcommands=(
{1}  )
  if ((CURRENT == 2)); then
    if [[ $PREFIX == -* ]]; then compadd -- --help --version; else _describe command subcommands; fi
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{2}  esac
}}
# The file is either loaded from fpath, or sourced.
if [[ $funcstack[1] == _{0} ]]; then _{0} "$@"; else compdef _{0} {0}; fi
)script",
                     program, names, cases);
}

std::string fish_offer(const Values& values) {
  std::string offer = values.files ? " -F" : " -f";
  if (!values.words.empty()) offer += fmt::format(" -a '{}'", join(values.words, " "));
  return offer;
}

std::string fish_script(const std::string& program, Commands commands) {
  const auto described = [](const std::string& help) {
    return fmt::format(" -d '{}'\n", escaped(help, "'\\"));
  };
  const std::string first = fmt::format("complete -c {} -n __fish_use_subcommand -f", program);
  std::string script = first + " -l help\n" + first + " -l version\n";
  for (const Command& command : commands) {
    script += fmt::format("{} -a {}{}", first, command.name, described(command.help));
    const std::string within = fmt::format(
        R"(complete -c {} -n 'contains -- {} (commandline -opc)[2]')", program, command.name);
    // A general -F would hold for the flags' values too, and files are the default anyway.
    if (const Values operands = operand_values(command); !operands.files) {
      script += within + fish_offer(operands) + '\n';
    }
    for (const Flag& flag : flags_of(command)) {
      script += fmt::format("{} -l {}{}{}", within, flag.name + 2,
                            flag.is_switch() ? "" : " -r" + fish_offer(values_of(flag)),
                            described(flag.help));
    }
  }
  return script;
}

}  // namespace

std::string completion_script(const std::string& shell, const std::string& program,
                              Commands commands) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  if (!std::ranges::all_of(program, is_plain)) {
    throw InputError(fmt::format(
        "cannot complete {}: a program's name may have only letters, digits, _, - and . for that.",
        quote(program)));
  }
  if (shell == "bash") return bash_script(program, commands);
  if (shell == "zsh") return zsh_script(program, commands);
  if (shell == "fish") return fish_script(program, commands);
  throw InputError(fmt::format("completion: expected bash, zsh or fish, found {}.", quote(shell)));
}

}  // namespace sortie
