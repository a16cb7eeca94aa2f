#include "launch/process.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "base/text.h"
#include "launch/exit_status.h"
#include "launch/pipe.h"
#include "launch/signal_watch.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

// Other threads may have held locks at the fork, so this must not allocate.
void prepare_child(const ChildCommand& command, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(kRunFailed);
  if (command.own_group) setpgid(0, 0);
  for (const int descriptor : command.inherited) fcntl(descriptor, F_SETFD, 0);
  if (command.errors >= 0) dup2(command.errors, STDERR_FILENO);
  if (command.input_and_output < 0) return;
  dup2(command.input_and_output, STDIN_FILENO);
  dup2(command.input_and_output, STDOUT_FILENO);
}

}  // namespace

ChildCommand ChildCommand::of(std::vector<std::string> arguments) {
  ChildCommand command{.arguments = std::move(arguments)};
  for (char** entry = environ; *entry != nullptr; ++entry) command.environment.emplace_back(*entry);
  return command;
}

void ChildCommand::add(const std::vector<std::string>& more_arguments) {
  arguments.insert(arguments.end(), more_arguments.begin(), more_arguments.end());
}

void ChildCommand::set_variable(const std::string& name, const std::string& value) {
  std::erase_if(environment,
                [&](const std::string& entry) { return entry.starts_with(name + '='); });
  environment.push_back(name + '=' + value);
}

void ChildCommand::hand_down(const std::string& variable, int descriptor) {
  set_variable(variable, std::to_string(descriptor));
  inherited.push_back(descriptor);
}

pid_t start_child(const ChildCommand& command) {
  const std::vector<char*> arguments = c_strings(command.arguments);
  const std::vector<char*> environment = c_strings(command.environment);
  const pid_t parent = getpid();
  sigset_t held;
  sigset_t before;
  sigemptyset(&held);
  for (const int signal : command.held_signals) sigaddset(&held, signal);
  Pipe failure;

  pthread_sigmask(SIG_BLOCK, &held, &before);
  const pid_t pid = fork();
  if (pid == 0) {
    prepare_child(command, parent);
    execvpe(arguments[0], arguments.data(), environment.data());
    [[maybe_unused]] const ssize_t written = write(failure.writer(), &errno, sizeof errno);
    _exit(kRunFailed);
  }
  int error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);

  if (pid > 0) {
    failure.close_writer();
    pollfd exec_done{failure.reader(), POLLIN, 0};
    TEMP_FAILURE_RETRY(poll(&exec_done, 1, -1));
    if (read(failure.reader(), &error, sizeof error) != sizeof error) return pid;
    TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
  }
  throw RunError(fmt::format("cannot run {}: {}.", printable(command.arguments[0]),
                             std::generic_category().message(error)));
}

std::string own_program() {
  return std::filesystem::read_symlink("/proc/self/exe");
}

std::string describe_end(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}.", WEXITSTATUS(status));
  const std::string_view hint =
      WTERMSIG(status) == SIGKILL ? " If nobody sent that, the host ran out of memory." : "";
  return fmt::format("was killed by {}.{}", signal_name(WTERMSIG(status)), hint);
}

}  // namespace sortie
