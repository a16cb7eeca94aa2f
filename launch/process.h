#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace sortie {

struct ChildCommand {
  std::vector<std::string> arguments;    // the first is looked up in PATH
  std::vector<std::string> environment;  // NAME=value
  std::vector<int> inherited;            // descriptors that stay open
  int input_and_output = -1;             // if set, replaces both standard ones
  int errors = -1;                       // if set, replaces standard error
  bool own_group = false;                // so that the terminal's signals do not reach it
  std::vector<int> held_signals;         // blocked until the child is ready for them

  // With this process's environment.
  static ChildCommand of(std::vector<std::string> arguments);

  void add(const std::vector<std::string>& more_arguments);
  void set_variable(const std::string& name, const std::string& value);
  void hand_down(const std::string& variable, int descriptor);
};

// The kernel kills the child when the calling thread ends. Throws RunError.
pid_t start_child(const ChildCommand& command);

std::string own_program();  // its path

// Completes "it ...", from a status of waitpid.
std::string describe_end(int status);

}  // namespace sortie
