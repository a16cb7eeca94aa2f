#include "carrier/checkpoint/job_record.h"

#include <fmt/core.h>
#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/text.h"
#include "carrier/checkpoint/delays.h"
#include "carrier/checkpoint/manifest.h"
#include "graph/loader/text_file.h"
#include "proto/optimizers.h"
#include "proto/views.h"
#include "runtime/io/checksum.h"
#include "runtime/io/file.h"

namespace sortie {
namespace {

constexpr int64_t kSampledRows = 64;

std::string sample_checksum(const Dataset& data, int column) {
  const TensorType& type = data.columns()[column].type;
  std::vector<std::byte> bytes(type.shape.elements(1) * size_of(type.dtype));
  Checksum checksum;
  for (int64_t i = 0; i < kSampledRows; ++i) {
    const int64_t row = i * (data.rows() - 1) / (kSampledRows - 1);
    data.read(column, {&row, 1}, bytes.data());
    checksum.add(bytes);
  }
  return checksum.digits();
}

checkpoint::Position record_data(const PreparedJob& prepared) {
  checkpoint::Position position;
  position.set_batch_size(prepared.plan.batch_size());
  if (!prepared.data) return position;
  const Dataset& data = *prepared.data;
  position.set_batch_size(std::min(position.batch_size(), data.rows()));
  position.set_rows(data.rows());
  position.set_shuffle(prepared.job.data().shuffle());
  for (int column = 0; column < std::ssize(data.columns()); ++column) {
    (*position.mutable_samples())[data.columns()[column].name] = sample_checksum(data, column);
  }
  return position;
}

// Pins, splits and the grouping into tasks change no result.
std::string program_checksum(const Program& program) {
  std::string bytes;
  for (const Task& task : program.task()) {
    for (const Op& op : task.op()) bytes += op.SerializeAsString();
  }
  return checksum_of(bytes + join({program.loss().begin(), program.loss().end()}));
}

bool has_own_operators(const plan::Graph& graph) {
  const auto is_operator = [](const plan::Instruction& instruction) {
    return instruction.kind() == plan::Instruction::OPERATOR;
  };
  return std::ranges::any_of(graph.nodes(), [&](const plan::Node& node) {
    return std::ranges::any_of(node.instructions(), is_operator);
  });
}

class Comparison {
 public:
  Comparison(const checkpoint::Manifest& saved, const std::string& folder,
             const PreparedJob& prepared)
      : saved_(saved), now_(record_job(prepared)), folder_(folder), prepared_(prepared) {}

  std::vector<std::string> run() && {
    compare_parameters();
    same("the optimizer", quote(saved_.optimizer().name()), quote(now_.optimizer().name()));
    same("the seed", saved_.seed(), now_.seed());
    compare_data();
    if (const std::string difference = difference_in_delay_lines(saved_, now_);
        !difference.empty()) {
      refuse(difference);
    }
    if (prepared_.steps && *prepared_.steps < saved_.step()) {
      throw InputError(about_file(
          folder_, fmt::format("this checkpoint is of step {}, and the job ends at step {}. Raise "
                               "--steps, or make a model of an earlier one with `sortie export`.",
                               saved_.step(), *prepared_.steps)));
    }
    compare_settings();
    compare_averages();
    if (saved_.program_checksum() != now_.program_checksum() ||
        saved_.model().config() != now_.model().config()) {
      warnings_.push_back(
          fmt::format("{} changed since the checkpoint.",
                      now_.has_model() ? "the model's config.json has" : "the program's ops have"));
    }
    note_unsaved_state();
    return std::move(warnings_);
  }

 private:
  [[noreturn]] void refuse(const std::string& difference) const {
    throw InputError(about_file(
        folder_, fmt::format("cannot resume, as {}. Undo that change. Or start a new run, in "
                             "another --out, from the weights that `sortie export` makes of it.",
                             difference)));
  }

  template <typename Value>
  void same(std::string_view what, const Value& was, const Value& is) const {
    if (was != is) refuse(fmt::format("{} was {} and is now {}", what, was, is));
  }

  void compare_parameters() {
    std::map<std::string, const checkpoint::Parameter*> unmatched;
    for (const checkpoint::Parameter& was : saved_.parameters()) unmatched[was.name()] = &was;
    std::vector<std::string> stateless;
    for (const checkpoint::Parameter& is : now_.parameters()) {
      const auto was = unmatched.extract(is.name());
      if (!was) refuse(fmt::format("parameter {} is new", quote(is.name())));
      same("parameter " + quote(is.name()), to_string(shape_from(was.mapped()->shape())),
           to_string(shape_from(is.shape())));
      const auto is_new_state = [&](const std::string& slot) {
        return slot != kAverageSlot && std::ranges::count(was.mapped()->slots(), slot) == 0;
      };
      if (std::ranges::any_of(is.slots(), is_new_state)) stateless.push_back(quote(is.name()));
    }
    if (!unmatched.empty()) {
      refuse(fmt::format("parameter {} is gone", quote(unmatched.begin()->first)));
    }
    if (stateless.empty()) return;
    warnings_.push_back(fmt::format(
        "the checkpoint has no optimizer state for {}{}, so that starts from zero.", stateless[0],
        stateless.size() > 1 ? fmt::format(" and {} more", stateless.size() - 1) : ""));
  }

  // With any of these changed, rows would be repeated or lost.
  void compare_data() const {
    const checkpoint::Position& was = saved_.position();
    const checkpoint::Position& is = now_.position();
    same("the data", counted(was.rows(), "row"), counted(is.rows(), "row"));
    same("data.batch_size", was.batch_size(), is.batch_size());
    same("data.shuffle", was.shuffle(), is.shuffle());
    for (const auto& [column, checksum] : is.samples()) {
      const auto found = was.samples().find(column);
      if (found == was.samples().end() || found->second == checksum) continue;
      refuse(fmt::format("the data has other values in {}", quote(column)));
    }
  }

  void compare_settings() {
    using google::protobuf::util::MessageDifferencer;
    std::vector<std::string> changed;
    const google::protobuf::Descriptor& fields = *Optimizer::descriptor();
    for (int i = 0; i < fields.field_count(); ++i) {
      const google::protobuf::FieldDescriptor* field = fields.field(i);
      if (field->name() == "decay_steps" && now_.optimizer().decay() == "constant") continue;
      if (field->name() == "average" &&
          saved_.optimizer().has_average() != now_.optimizer().has_average()) {
        continue;
      }
      MessageDifferencer differencer;
      differencer.set_message_field_comparison(MessageDifferencer::EQUIVALENT);
      if (!differencer.CompareWithFields(saved_.optimizer(), now_.optimizer(), {field}, {field})) {
        changed.push_back(field->name());
      }
    }
    if (changed.empty()) return;
    const bool follows_steps = std::ranges::count(changed, "decay_steps") > 0 &&
                               !prepared_.job.optimizer().has_decay_steps();
    warnings_.push_back(fmt::format(
        "the optimizer has another {} than at the checkpoint, and uses that from here on.{}",
        join(changed), follows_steps ? " Unless the job sets it, decay_steps follows steps." : ""));
  }

  void compare_averages() {
    const Optimizer& is = now_.optimizer();
    if (saved_.optimizer().has_average() == is.has_average()) return;
    if (!is.has_average()) {
      warnings_.emplace_back("the job keeps no average any more, so the checkpoint's is dropped.");
    } else if (is.average().start() <= saved_.step()) {
      warnings_.push_back(fmt::format(
          "the checkpoint has no average, so its weights stand for all earlier steps. To average "
          "only the steps from here on, set optimizer.average.start to {}.",
          saved_.step() + 1));
    }
  }

  void note_unsaved_state() {
    if (saved_.position().stream_ended() || !has_own_operators(prepared_.plan.graphs(0))) return;
    if (!prepared_.data) {
      warnings_.push_back(fmt::format(
          "a checkpoint cannot wind a stream on. Its sources are asked for rows from {}: one that "
          "ignores first_row repeats or loses some.",
          saved_.position().rows_taken()));
    } else {
      warnings_.emplace_back("whatever the job's own operators keep between steps starts afresh.");
    }
  }

  const checkpoint::Manifest& saved_;
  const checkpoint::Manifest now_;
  const std::string& folder_;
  const PreparedJob& prepared_;
  std::vector<std::string> warnings_;
};

}  // namespace

std::vector<std::string> state_slots(const Optimizer& optimizer) {
  if (state_per_element(optimizer) == 0) return {};
  if (is_adamw(optimizer)) return {"exp_avg", "exp_avg_sq"};
  return {optimizer.name() == "sgd" ? "momentum_buffer" : "sum"};
}

std::vector<std::string> slots_of(const plan::Param& param, const Optimizer& optimizer) {
  if (!param.trained()) return {kWeightSlot};
  std::vector<std::string> slots = state_slots(optimizer);
  slots.insert(slots.begin(), kWeightSlot);
  if (optimizer.has_average()) slots.emplace_back(kAverageSlot);
  return slots;
}

checkpoint::Manifest record_job(const PreparedJob& prepared) {
  const plan::Plan& plan = prepared.plan;
  checkpoint::Manifest manifest;
  manifest.set_version(kCheckpointVersion);
  manifest.set_written_by("sortie " SORTIE_VERSION);
  manifest.set_seed(plan.seed());
  *manifest.mutable_position() = record_data(prepared);
  *manifest.mutable_optimizer() = plan.optimizer();
  *manifest.mutable_mesh() = plan.mesh();
  if (prepared.job.has_model()) {
    const std::string& folder = prepared.job.model().path();
    const std::string config = std::filesystem::path(folder) / "config.json";
    manifest.mutable_model()->set_path(folder);
    manifest.mutable_model()->set_config(decode_text(read_small_file(config, "config"), config));
  } else {
    manifest.set_program_checksum(program_checksum(prepared.program));
  }
  for (const plan::Param& param : plan.params()) {
    checkpoint::Parameter& parameter = *manifest.add_parameters();
    parameter.set_name(param.name());
    *parameter.mutable_shape() = param.shape();
    for (const std::string& slot : slots_of(param, plan.optimizer())) parameter.add_slots(slot);
  }
  record_delay_lines(plan, manifest);
  return manifest;
}

std::vector<std::string> compare_with_job(const checkpoint::Manifest& saved,
                                          const std::string& folder, const PreparedJob& prepared) {
  return Comparison(saved, folder, prepared).run();
}

}  // namespace sortie
