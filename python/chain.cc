// What sortie.torch drives: a script's rank, its World, and the carrier of a chain of layers.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "carrier/folder/output_folder.h"
#include "drivers/torch/chain_rank.h"
#include "drivers/torch/script_checkpoints.h"
#include "launch/exit_status.h"
#include "launch/rank_environment.h"
#include "launch/script_rank.h"
#include "proto/views.h"
#include "python/tensors.h"

namespace sortie::python {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// What is known of a Pipeline before it has seen a batch.
struct ChainOutline {
  ChainOutline(const ScriptRank& script, FlagValues flags, const std::vector<std::string>& layers)
      : job(script.job_for(std::move(flags))),
        placement(place_chain(job.source.job, job.source.map, layers)),
        rank(script.rank()) {}

  nb::bytes survey(bool use_gpus) {
    if (!use_gpus) job.source.job.set_device("cpu");
    hardware = survey_hardware(job.source.job, rank);
    const std::string facts = hardware.facts.SerializeAsString();
    return nb::bytes(facts.data(), facts.size());
  }

  // This rank's GPU, or why it has none. The carrier will come to the same choice.
  std::pair<std::optional<int>, std::string> choose_gpu(const std::vector<nb::bytes>& surveys) {
    std::vector<wire::Hardware> all(surveys.size());
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].ParseFromArray(surveys[i].c_str(), static_cast<int>(surveys[i].size()));
    }
    const DeviceChoice choice = choose_devices(job.source.job, placement.outline, all);
    if (const std::optional<int> place = choice.gpus[rank]) gpu = hardware.gpus[*place].index;
    return {gpu, choice.reason};
  }

  std::string problem_with_out() const try {
    check_output_folder(job.out, job.overwrite || job.resume);
    return "";
  } catch (const InputError& error) {
    return error.what();
  }

  ScriptJob job;
  ChainPlacement placement;
  int rank;
  Hardware hardware;
  std::optional<int> gpu;
};

// The methods of sortie.torch's Stage. The carrier rewords what passes through it, so the first
// exception is kept here, to be raised as it was.
class PythonTasks final : public ChainTasks {
 public:
  explicit PythonTasks(nb::handle stage)
      : stage_(stage),
        forward_(stage.attr("forward")),
        backward_(stage.attr("backward")),
        weight_(stage.attr("weight")) {}

  Written forward(const Firing& firing) override { return fire(forward_, firing); }
  Written backward(const Firing& firing) override { return fire(backward_, firing); }
  void weight(int chunk, int micro_batch) override {
    in_python([&] { weight_(chunk, micro_batch); });
  }
  void complete_gradients(int index) override {
    in_python([&] { stage_.attr("complete_gradients")(index); });
  }
  void write_totals() override {
    in_python([&] { stage_.attr("write_totals")(); });
  }
  void update(const ChainOutcome& outcome) override {
    in_python([&] { stage_.attr("update")(outcome); });
  }

  void raise_if_failed() const {
    if (raised_) std::rethrow_exception(raised_);
  }

 private:
  template <typename Work>
  void in_python(const Work& work) {
    const nb::gil_scoped_acquire lock;
    try {
      work();
    } catch (const nb::python_error&) {
      raised_ = std::current_exception();
      throw RunError("Python raised an exception.");
    }
  }

  Written fire(const nb::object& method, const Firing& firing) {
    Written written;
    in_python([&] {
      std::tie(written.layout, written.bytes) = nb::cast<std::pair<int64_t, int64_t>>(method(
          firing.chunk, firing.micro_batch, firing.input, firing.input_layout, firing.output));
    });
    return written;
  }

  nb::handle stage_;
  nb::object forward_;
  nb::object backward_;
  nb::object weight_;
  std::exception_ptr raised_;
};

using SharedSizes = std::tuple<std::vector<int>, int64_t, bool>;

std::unique_ptr<ChainRank> connect(World& world, const ChainOutline& outline, int64_t batch_rows,
                                   std::vector<int64_t> token_bytes, bool tokens_vary,
                                   const std::vector<SharedSizes>& shared, int sums,
                                   std::optional<double> clip_norm, ScriptCheckpoints& checkpoints,
                                   int64_t steps_done) {
  ChainSizes sizes{batch_rows, std::move(token_bytes), tokens_vary, {}, sums, clip_norm};
  for (const auto& [chunks, elements, wide] : shared) {
    sizes.shared.push_back({chunks, elements, wide});
  }
  CarrierSetup setup;
  setup.options.out = outline.job.out;
  // The folder was checked as the Pipeline was made. What is there now, the script has put there.
  setup.options.overwrite = true;
  setup.token = job_token();
  return std::make_unique<ChainRank>(world, outline.job.source, outline.placement.chunks,
                                     std::move(sizes), std::move(setup), outline.hardware,
                                     checkpoints.policy(), steps_done);
}

ChainOutcome run_round(ChainRank& rank, nb::handle stage, bool training, int64_t step,
                       int64_t rows) {
  PythonTasks tasks(stage);
  try {
    const nb::gil_scoped_release unlocked;
    return rank.run(tasks, training, step, rows);
  } catch (const RunError&) {
    tasks.raise_if_failed();
    throw;
  }
}

void check_signals() {
  const nb::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Python ignores what its own exit handlers raise. This one runs after all of those.
void fail_at_exit() {
  Py_AtExit([] {
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(kRunFailed);
  });
}

void bind_script(nb::module_& module) {
  module.def("fail_at_exit", fail_at_exit);
  nb::enum_<Ending::Reason>(module, "Ending")
      .value("FAILED", Ending::Reason::kFailed)
      .value("BAD_INPUT", Ending::Reason::kBadInput)
      .value("FOLLOWED", Ending::Reason::kFollowed)
      .value("STOPPED", Ending::Reason::kStopped);
  nb::class_<ScriptRank>(module, "ScriptRank")
      .def(nb::init<>())
      .def_prop_ro("rank", &ScriptRank::rank)
      .def_prop_ro("world_size", &ScriptRank::world_size)
      .def_prop_ro("stopping", [](ScriptRank& self) { return self.requests().stop.load(); })
      .def("request_stop", [](ScriptRank& self) { self.requests().stop = true; })
      .def("send_last_words", &ScriptRank::send_last_words);
}

void bind_outline(nb::module_& module) {
  using Self = ChainOutline;
  const auto chunks = [](const Self& self) {
    std::vector<std::tuple<int, int, int>> all;
    for (const ChainChunk& chunk : self.placement.chunks) {
      all.emplace_back(chunk.first_layer, chunk.end_layer, chunk.stage);
    }
    return all;
  };
  const auto places = [](const Self& self) {
    const RankMesh mesh = mesh_of(self.placement.outline);
    std::vector<std::pair<int, int>> all(mesh.size());
    for (int rank = 0; rank < mesh.size(); ++rank) {
      all[rank] = {replica_of(self.placement.outline, mesh.coordinates_of(rank)),
                   mesh.coordinates_of(rank).stage()};
    }
    return all;
  };
  const auto checkpoint = [](const Self& self) {
    const Checkpoint& asked = self.job.checkpoint;
    return std::tuple(asked.has_every() ? std::optional(asked.every()) : std::nullopt,
                      asked.has_minutes() ? std::optional(asked.minutes()) : std::nullopt,
                      asked.has_keep() ? std::optional(asked.keep()) : std::nullopt);
  };
  nb::class_<Self>(module, "ChainOutline")
      .def(nb::init<const ScriptRank&, FlagValues, const std::vector<std::string>&>())
      .def_prop_ro("chunks", chunks)
      .def_prop_ro("places", places)
      .def_prop_ro("micro_batches",
                   [](const Self& self) { return self.placement.outline.micro_batches(); })
      .def_prop_ro("splits_backward",
                   [](const Self& self) { return self.placement.splits_backward; })
      .def_prop_ro("digest", [](const Self& self) { return self.placement.digest; })
      .def_prop_ro("schedule", [](const Self& self) { return self.placement.outline.schedule(); })
      .def_prop_ro("device", [](const Self& self) { return self.job.source.job.device(); })
      .def_prop_ro("quiet", [](const Self& self) { return self.job.quiet; })
      .def_prop_ro("overwrite", [](const Self& self) { return self.job.overwrite; })
      .def_prop_ro("resume", [](const Self& self) { return self.job.resume; })
      .def_prop_ro("saves", [](const Self& self) { return !self.job.no_save; })
      .def_prop_ro("checkpoint", checkpoint)
      .def_prop_rw(
          "out", [](const Self& self) { return self.job.out; },
          [](Self& self, std::string out) { self.job.out = std::move(out); })
      .def("problem_with_out", &Self::problem_with_out)
      .def("survey", &Self::survey)
      .def("choose_gpu", &Self::choose_gpu);
}

void bind_world(nb::module_& module) {
  nb::enum_<World::Call>(module, "Call")
      .value("STEP", World::Call::kStep)
      .value("HOUSEKEEPING", World::Call::kHousekeeping)
      .value("END", World::Call::kEnd);
  const auto join = [](World* self, ScriptRank& script, const ChainOutline& outline) {
    new (self)
        World(script.control_options(outline.job.source.job), script.requests(), check_signals);
  };
  const auto post = [](World& self, int to, const std::string& tag, const nb::bytes& bytes) {
    self.post(to, tag, {bytes.c_str(), bytes.size()});
  };
  const auto collect = [](World& self, int from, const std::string& tag) {
    std::string bytes;
    {
      const nb::gil_scoped_release unlocked;
      bytes = self.collect(from, tag);
    }
    return nb::bytes(bytes.data(), bytes.size());
  };
  nb::class_<World>(module, "World")
      .def("__init__", join, nb::keep_alive<1, 2>(), Unlocked())
      .def("enter", &World::enter)
      .def("leave", &World::leave)
      .def("set_housekeeping", &World::set_housekeeping)
      .def("post", post)
      .def("collect", collect)
      .def("fail", &World::fail, Unlocked())
      .def("finish", &World::finish, Unlocked())
      .def("connect", connect, nb::keep_alive<0, 1>(), nb::keep_alive<0, 9>(), Unlocked());
}

void bind_rank(nb::module_& module) {
  const auto memory = [](nb::handle self, std::optional<int> gpu) {
    const ChainRank& rank = nb::cast<ChainRank&>(self);
    nb::dict gradients;
    for (const auto& [index, flat] : rank.gradients())
      gradients[nb::int_(index)] = to_dlpack(flat, self, gpu);
    return std::tuple(to_dlpack(rank.arena(), self, gpu), to_dlpack(rank.totals(), self, gpu),
                      gradients);
  };
  const auto stream = [](const ChainRank& self) {
    return nb::steal(PyLong_FromVoidPtr(self.device().native_stream()));
  };
  const auto record = [](ChainRank& self, int64_t step, double loss, double grad_norm,
                         std::optional<double> lr) {
    self.record({.step = step, .loss = loss, .grad_norm = grad_norm, .lr = lr});
  };
  nb::class_<ChainOutcome>(module, "Outcome")
      .def_ro("loss", &ChainOutcome::loss)
      .def_ro("count", &ChainOutcome::count)
      .def_ro("grad_norm", &ChainOutcome::grad_norm)
      .def_ro("correction", &ChainOutcome::correction)
      .def_ro("scale", &ChainOutcome::scale)
      .def_ro("finite", &ChainOutcome::finite)
      .def_ro("stop", &ChainOutcome::stop)
      .def_ro("save", &ChainOutcome::save)
      .def_ro("sums", &ChainOutcome::sums);
  nb::class_<ChainRank>(module, "ChainRank")
      .def("memory", memory, nb::arg("gpu").none())
      .def_prop_ro("places", &ChainRank::places_of_sums)
      .def_prop_ro("stream", stream)
      .def_prop_ro("warning", &ChainRank::warning)
      .def("run", run_round)
      .def("record", record, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("finish", &ChainRank::finish, Unlocked());
}

// A name, a slot, an address, a number of bytes, whether they are on the GPU, `copies` and `spare`.
using HeldBytes =
    std::tuple<std::string, std::string, uintptr_t, int64_t, bool, std::vector<int>, bool>;

void* at_address(uintptr_t address) {
  return std::bit_cast<void*>(address);
}

std::string save_held(ScriptCheckpoints& checkpoints, const ChainRank& rank, int64_t step,
                      const std::vector<HeldBytes>& held, int64_t all_bytes, bool changed) {
  Inventory inventory;
  for (const auto& [name, slot, address, bytes, on_gpu, copies, spare] : held) {
    inventory.push_back({.name = name,
                         .slot = slot,
                         .region = Region::of(Range{0, bytes}),
                         .data = at_address(address),
                         .dtype = DType::kU8,
                         .device = on_gpu ? &rank.device() : nullptr,
                         .copies = copies,
                         .spare = spare});
  }
  return checkpoints.save(step, inventory, all_bytes, changed);
}

void bind_checkpoints(nb::module_& module) {
  using Self = ScriptCheckpoints;
  const auto make = [](Self* self, World& world, const ChainOutline& outline) {
    new (self) Self(world.meeting(), outline.job.checkpoint, !outline.job.no_save);
  };
  nb::class_<Self>(module, "ScriptCheckpoints")
      .def("__init__", make, nb::keep_alive<1, 2>())
      .def_prop_ro("out", &Self::out)
      .def_prop_ro("is_keeper", &Self::is_keeper)
      .def("restart_clock", [](Self& self) { self.policy().restart_clock(); })
      .def("find_newest", &Self::find_newest, Unlocked())
      .def("lack_of_room", &Self::lack_of_room)
      .def("claim", &Self::claim, nb::arg(), nb::arg(), nb::arg("lock"), Unlocked())
      .def("save", save_held, Unlocked())
      .def("close", &Self::close, Unlocked());

  const auto open = [](World& world, const std::string& path, bool verify) {
    return open_script_checkpoint(path, verify, world.meeting(), world.size());
  };
  const auto read = [](StoredCheckpoint& self, const std::string& name, const std::string& slot,
                       uintptr_t address, int64_t bytes) {
    self.read(name, slot, Region::of(Range{0, bytes}), DType::kU8, at_address(address));
  };
  const auto read_bytes = [](StoredCheckpoint& self, const std::string& name,
                             const std::string& slot) {
    const std::string bytes = self.read_bytes(name, slot);
    return nb::bytes(bytes.data(), bytes.size());
  };
  nb::class_<StoredCheckpoint>(module, "StoredCheckpoint")
      .def("read", read, Unlocked())
      .def("read_bytes", read_bytes);
  module.def("open_checkpoint", open, Unlocked());
  module.def("sync_path", sync_path);
}

}  // namespace

void bind_chain(nb::module_& module) {
  bind_script(module);
  bind_outline(module);
  bind_world(module);
  bind_rank(module);
  bind_checkpoints(module);
}

}  // namespace sortie::python
