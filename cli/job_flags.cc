#include "cli/job_flags.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "base/text.h"
#include "cli/number.h"

namespace sortie {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr auto kJobFlags = std::to_array<JobFlag>({
    {"--dp", "mesh.dp", "N", "Data-parallel replicas"},
    {"--pp", "mesh.pp", "N", "Pipeline stages"},
    {"--mp", "mesh.mp", "N", "Tensor-parallel ranks in each stage"},
    {"--sharding", "mesh.sharding", "N", "Further replicas, which share out the optimizer"},
    {"--order", "mesh.order", "AXES", "As in dp,pp,sharding,mp; the last varies fastest"},
    {"--schedule", "schedule.name", "NAME",
     "1f1b, gpipe, interleaved, zb-h1, zb-h2, zb-v, auto or FILE.csv"},
    {"--micro-batches", "schedule.micro_batches", "N", "Micro-batches per replica and step"},
    {"--chunks", "schedule.chunks", "N", "Virtual stages per rank"},
    {"--max-in-flight", "schedule.max_in_flight", "N", "Micro-batches that auto may hold per rank"},
    {"--fill-bubbles", "schedule.fill_bubbles", "", "Run weight gradients while a task is late"},
    {"--cuts", "schedule.cuts", "TASKS", "The first task of each stage after the first"},
    {"--recompute", "recompute", "", "Keep only each task's inputs for backward"},
    {"--memory", "memory", "BYTES", "What a rank may use"},
    {"--steps", "steps", "N", "Steps to run"},
    {"--seed", "seed", "N", "Seed of fresh weights, shuffling and dropout"},
    {"--device", "device", "NAME", "auto, cpu or cuda"},
    {"--precision", "precision", "NAME", "Of products on a GPU: fp32, tf32 or bf16"},
    {"--cpu-stages", "cpu_stages", "STAGES", "As in 0,3: stages that stay on the CPU"},
    {"--transport", "transport", "NAME", "auto, or tcp for the between-hosts path on one host"},
    {"--threads", "threads", "N", "Compute threads per rank"},
    {"--stall-timeout", "stall_timeout", "SECONDS", "Fail when no rank makes progress this long"},
    {"--heartbeat-timeout", "heartbeat_timeout", "SECONDS", "Fail when a rank is silent this long"},
    {"--save-dtype", "save_dtype", "NAME", "Of the saved weights: f32, bf16 or f16"},
    {"--save-shard-bytes", "save_shard_bytes", "BYTES", "Save a larger model in several files"},
    {"--trace", "trace", "", "Write a timeline of all ranks for Perfetto"},
    {"--checkpoint-every", "checkpoint.every", "STEPS", "Save a checkpoint this often"},
    {"--checkpoint-keep", "checkpoint.keep", "N", "How many checkpoints to keep"},
    {"--hosts", "cluster.hosts", "HOSTS", "As in a,b: start the ranks there over ssh"},
    {"--nic", "cluster.nic", "NAME", "The network interface between hosts"},
    {"--rendezvous-timeout", "cluster.rendezvous_timeout", "SECONDS",
     "How long ranks may take to join"},
    {"--max-restarts", "cluster.max_restarts", "N",
     "Restart a failed job from its last checkpoint"},
});

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

bool parse_switch(std::string_view flag, const std::string& text) {
  if (text == "true" || text == "false") return text == "true";
  throw InputError(fmt::format("{}: expected true or false, found {}.", flag, quote(text)));
}

void set_field(Job& job, const JobFlag& flag, const std::string& text) {
  Message* owner = &job;
  const FieldDescriptor* field = nullptr;
  for (const std::string& name : split(flag.field, '.')) {
    if (field != nullptr) owner = owner->GetReflection()->MutableMessage(owner, field);
    field = owner->GetDescriptor()->FindFieldByName(name);
  }
  const google::protobuf::Reflection& fields = *owner->GetReflection();
  if (field->is_repeated()) {
    fields.ClearField(owner, field);
    for (const std::string& part : split(text, ',')) {
      if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
        fields.AddString(owner, field, part);
      } else {
        fields.AddInt32(owner, field, parse_number<int32_t>(flag.name, part));
      }
    }
    return;
  }
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return fields.SetInt32(owner, field, parse_number<int32_t>(flag.name, text));
    case FieldDescriptor::CPPTYPE_INT64:
      return fields.SetInt64(owner, field, parse_number<int64_t>(flag.name, text));
    case FieldDescriptor::CPPTYPE_BOOL:
      return fields.SetBool(owner, field, parse_switch(flag.name, text));
    case FieldDescriptor::CPPTYPE_UINT64:
      return fields.SetUInt64(owner, field, parse_number<uint64_t>(flag.name, text));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return fields.SetDouble(owner, field, parse_number<double>(flag.name, text));
    case FieldDescriptor::CPPTYPE_STRING:
      return fields.SetString(owner, field, text);
    default:
      throw std::logic_error(fmt::format("{} names a field that no flag can set", flag.name));
  }
}

int64_t virtual_stages(const Job& job) {
  return int64_t{job.mesh().pp()} * std::max(job.schedule().chunks(), 1);
}

// Pins mean something only on the mesh that they were written for.
void check_pins(const JobSource& source) {
  const int64_t stages = virtual_stages(source.job);
  for (int index = 0; index < source.job.program().task_size(); ++index) {
    const Task& task = source.job.program().task(index);
    if (!task.has_stage() || (task.stage() >= 0 && task.stage() < stages)) continue;
    if (stages < 1) {
      source.map.fail("mesh.pp",
                      fmt::format("pp must be at least 1, not {}.", source.job.mesh().pp()));
    }
    source.map.fail(
        fmt::format("program.task[{}].stage", index),
        fmt::format("task {} is pinned to stage {}, but the job's mesh has {}. Pin it "
                    "to a stage from 0 to {}, or raise pp in the job.",
                    quote(task.name()), task.stage(), counted(stages, "stage"), stages - 1));
  }
}

void move_pins(Job& job, int64_t from_stages, int64_t to_stages) {
  // The builder refuses any other count.
  if (!job.has_program() || to_stages < 1 || to_stages > INT32_MAX) return;
  for (Task& task : *job.mutable_program()->mutable_task()) {
    if (task.has_stage()) task.set_stage(task.stage() * to_stages / from_stages);
  }
}

}  // namespace

std::span<const JobFlag> job_flags() {
  return kJobFlags;
}

JobSource apply_flags(JobSource source, const FlagValues& values) {
  const bool states_stages = source.job.mesh().has_pp();
  const int64_t own_stages = virtual_stages(source.job);
  if (states_stages) check_pins(source);

  for (const JobFlag& flag : kJobFlags) {
    const auto value = values.find(flag.name);
    if (value == values.end()) continue;
    set_field(source.job, flag, value->second);
    source.map.set_origin(flag.field, flag.name);
  }

  if (states_stages) move_pins(source.job, own_stages, virtual_stages(source.job));
  return source;
}

}  // namespace sortie
