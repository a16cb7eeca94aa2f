// Checking and running. A job and its options arrive as a command line, which has one meaning.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <atomic>
#include <csignal>

#include "carrier/memory/budget.h"
#include "cli/carrier_command.h"
#include "cli/commands.h"
#include "cli/run_command.h"
#include "drivers/run_rank.h"
#include "graph/print/print.h"
#include "launch/ending.h"
#include "launch/last_words.h"
#include "launch/process.h"
#include "launch/rank_environment.h"
#include "launch/say.h"
#include "launch/script_rank.h"
#include "proto/views.h"
#include "python/operators.h"

namespace sortie::python {
namespace {

// Bytes, as a path need not be UTF-8.
using Words = std::vector<nb::bytes>;

std::vector<std::string> strings_of(const Words& words) {
  std::vector<std::string> strings;
  strings.reserve(words.size());
  for (const nb::bytes& word : words) strings.emplace_back(word.c_str(), word.size());
  return strings;
}

// A command line and its Python tasks, ready for use without the GIL.
class Request {
 public:
  Request(const Words& words, nb::handle tasks)
      : words_(strings_of(words)), operators_(operators_of(tasks, blocks_)) {
    words_.insert(words_.begin(), "sortie");
    for (std::string& word : words_) argv_.push_back(word.data());
  }

  int argc() const { return static_cast<int>(argv_.size()); }
  char** argv() { return argv_.data(); }
  const Operators& operators() const { return operators_; }
  HostMemoryObserver observer() { return blocks_.observer(); }

  Invocation parse() {
    Invocation asked = parse_command_line(argc(), argv());
    start_logging(asked);
    return asked;
  }

  PreparedJob prepare(const Invocation& asked) const {
    return prepare_invocation(apply_flags(read_job(asked.job), asked.flags), asked, operators_);
  }

 private:
  std::vector<std::string> words_;
  std::vector<char*> argv_;
  HostBlocks blocks_;
  Operators operators_;
};

struct Needs {
  int ranks = 1;
  bool hosts = false;
  bool restarts = false;
};

Needs plan_job(const Words& words, nb::handle tasks) {
  Request request(words, tasks);
  const nb::gil_scoped_release unlocked;
  const PreparedJob prepared = request.prepare(request.parse());
  const Cluster& cluster = prepared.job.cluster();
  return {ranks_of(prepared.plan), !cluster.hosts().empty(), cluster.max_restarts() > 0};
}

std::string check_job(const Words& words, nb::handle tasks) {
  Request request(words, tasks);
  const nb::gil_scoped_release unlocked;
  const Invocation asked = request.parse();
  const PreparedJob prepared = request.prepare(asked);
  check_without_launch(asked, prepared, request.operators());
  return plan_summary(prepared.plan) + describe_memory(prepared, request.operators());
}

// Between a rank that runs in its caller's process, and the handler that Python has for SIGINT.
struct Interrupts {
  Requests requests;
  bool handled = false;  // there is such a handler
  std::atomic<bool> abandoned = false;
};

void run_only_rank(const Words& words, nb::handle tasks, Interrupts& interrupts) {
  Request request(words, tasks);
  const nb::gil_scoped_release unlocked;
  const Invocation asked = request.parse();
  const PreparedJob prepared = request.prepare(asked);
  check_launch(asked, prepared, request.operators());
  CarrierSetup setup{
      .options = {.out = asked.out, .overwrite = asked.overwrite, .resume = asked.resume},
      .quiet = asked.quiet,
      .on_host_memory = request.observer(),
      .requests = &interrupts.requests};
  // The process is the user's, so a task that is stuck gets an exception instead of an exit.
  setup.abandon = [&interrupts, thread = pthread_self()](const std::exception_ptr& error) {
    if (interrupts.abandoned.exchange(true)) return;
    if (interrupts.handled) {
      pthread_kill(thread, SIGINT);
    } else {
      // Python runs signal handlers on its main thread alone, so nothing can free the task.
      say(Ending::of(error).text + "\nThe run will raise this once its task returns.");
    }
  };
  run_rank(prepared, setup, request.operators());
}

void run_launched_rank(const Words& words, nb::handle tasks) {
  Request request(words, tasks);
  const nb::gil_scoped_release unlocked;
  Farewell farewell;
  run_carrier_command(request.parse(), request.operators(), farewell, request.observer());
}

// `exception` is the name of one of Sortie's. False if `run` did not start this process.
bool send_last_words(int rank, const std::string& exception, const std::string& text,
                     const std::string& traceback) {
  using Reason = LastWords::Reason;
  const Reason reason = exception == "InputError"    ? Reason::kBadInput
                        : exception == "PeerFailure" ? Reason::kFollowed
                        : exception == "Stopped"     ? Reason::kStopped
                                                     : Reason::kFailed;
  const int pipe = take_descriptor(kLastWordsVariable);
  if (pipe >= 0) LastWords(rank, {reason, text}, traceback).send(pipe);
  return pipe >= 0;
}

// Ranks start as this process did: from the same interpreter and script.
void launch_workers(const PreparedJob& prepared, const std::string& job_path,
                    const std::vector<std::string>& flags, SignalWatch& signals) {
  std::vector<std::string> program;
  {
    const nb::gil_scoped_acquire locked;
    program = strings_of(nb::cast<Words>(nb::module_::import_("sortie._worker").attr("program")()));
  }
  launch_program(std::move(program), prepared, job_path, flags, signals);
}

int run_worker(const Words& words, nb::handle tasks) {
  Request request(words, tasks);
  const nb::gil_scoped_release unlocked;
  return run_command_line(request.argc(), request.argv(), request.operators(), launch_workers,
                          request.observer());
}

int spawn(const Words& arguments, const Words& environment, int output, int errors) {
  return start_child({.arguments = strings_of(arguments),
                      .environment = strings_of(environment),
                      .input_and_output = output,
                      .errors = errors});
}

}  // namespace

void bind_runs(nb::module_& module) {
  nb::set_leak_warnings(false);  // a script may well end while it holds a result
  nb::class_<Needs>(module, "Needs")
      .def_ro("ranks", &Needs::ranks)
      .def_ro("hosts", &Needs::hosts)
      .def_ro("restarts", &Needs::restarts);
  nb::class_<Interrupts>(module, "Interrupts")
      .def(nb::init())
      .def_rw("handled", &Interrupts::handled)
      .def("abandoned", [](const Interrupts& self) { return self.abandoned.load(); })
      .def("request_stop", [](Interrupts& self) { return !self.requests.stop.exchange(true); });
  module.def("plan_job", plan_job);
  module.def("check_job", check_job);
  module.def("rank_among_several", rank_among_several);
  module.def("script_flags", script_flags);
  module.def("send_last_words", send_last_words);
  module.def("run_only_rank", run_only_rank);
  module.def("run_launched_rank", run_launched_rank);
  module.def("run_worker", run_worker);
  module.def("spawn", spawn);
  module.def("make_fresh_folder", make_fresh_folder);
}

}  // namespace sortie::python
