// Scripts that make a shell complete the commands, their flags and the flags' values.
#pragma once

#include <string>
#include <vector>

namespace sortie {

// As --help shows it.
struct FlagSynopsis {
  std::string name;
  std::string value_name;  // empty for a switch
  std::string help;
};

struct CommandSynopsis {
  std::string name;
  std::string help;
  std::vector<FlagSynopsis> flags;
  FlagSynopsis operand;  // its name is empty if the command takes none
};

// Throws InputError for a shell that it does not know.
std::string completion_script(const std::string& shell, const std::string& program,
                              const std::vector<CommandSynopsis>& commands);

}  // namespace sortie
