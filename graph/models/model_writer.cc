#include "graph/models/model_writer.h"

#include <fmt/core.h>

#include "base/text.h"
#include "graph/models/architectures.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr const char* kTargets = "targets";

void set_value(Attr& attr, const Attributes::Value& value) {
  if (const auto* number = std::get_if<double>(&value)) attr.set_f(*number);
  if (const auto* integer = std::get_if<int64_t>(&value)) attr.set_i(*integer);
  if (const auto* text = std::get_if<std::string>(&value)) attr.set_s(*text);
  if (const auto* flag = std::get_if<bool>(&value)) attr.set_b(*flag);
}

}  // namespace

Init constant_init(double value) {
  Init init;
  init.set_constant(value);
  return init;
}

Init normal_init(double deviation) {
  Init init;
  init.set_normal(deviation);
  return init;
}

ModelWriter::ModelWriter(const ModelRequest& request, const ModelConfig& config)
    : config_(config),
      sequence_length_(request.sequence_length),
      fresh_(request.stored_names.empty()),
      stored_(request.stored_names.begin(), request.stored_names.end()) {
  for (const char* name : {kIds, kTargets}) {
    Input& input = *program_.add_input();
    input.set_name(name);
    input.set_dtype(I64);
    input.add_shape(kBatch);
    input.add_shape(sequence_length_);
  }
}

int64_t ModelWriter::context(const std::string& key, int64_t fallback) {
  const int64_t positions = config_.size(key, fallback, kWidest);
  if (sequence_length_ > positions) {
    config_.fail(key, fmt::format("is {}, so data.sequence_length cannot be {}.", positions,
                                  sequence_length_));
  }
  return positions;
}

std::string ModelWriter::input_table_name(const std::string& usual, bool tied) const {
  return tied && !is_stored(usual) && is_stored(kOutputTable) ? kOutputTable : usual;
}

std::string ModelWriter::param(const std::string& name, const Shape& shape, const Init& init,
                               const Split& split) {
  if (!fresh_ && !is_stored(name)) {
    throw InputError(fmt::format(
        "{}: this model has the parameter {}, and its weights do not. Do they belong together?",
        printable(config_.path()), quote(name)));
  }
  Param& param = *program_.add_param();
  param.set_name(name);
  param.mutable_shape()->Add(shape.begin(), shape.end());
  if (!split.replicated()) param.set_split(split.axis);
  if (split.groups != 1) param.set_split_groups(split.groups);
  if (split.unit != 1) param.set_split_unit(split.unit);
  if (fresh_) *param.mutable_init() = init;
  return name;
}

void ModelWriter::task(const std::string& name) {
  program_.add_task()->set_name(name);
}

std::string ModelWriter::op(const std::string& type, const std::vector<std::string>& inputs,
                            const std::string& output, const Attributes& attributes) {
  Op& op = *program_.mutable_task()->rbegin()->add_op();
  op.set_type(type);
  for (const std::string& input : inputs) op.add_inputs(input);
  op.add_outputs(output);
  for (const auto& [name, value] : attributes.entries()) {
    Attr& attr = *op.add_attr();
    attr.set_name(name);
    set_value(attr, value);
  }
  return output;
}

std::string ModelWriter::positions(const std::string& output) {
  return op("positions", {kIds}, output);
}

std::string ModelWriter::attention(const std::vector<std::string>& inputs,
                                   const std::string& output, const Attributes& attributes) {
  return op("causal_attention", inputs, output, attributes);
}

Program ModelWriter::finish(const std::string& hidden, const std::string& output_table,
                            const std::function<bool(std::string_view)>& ignored) {
  const std::string logits = op("linear", {hidden, output_table}, "logits");
  program_.add_loss(op("cross_entropy", {logits, kTargets}, "loss"));

  std::set<std::string> unused = stored_;
  for (const Param& param : program_.param()) unused.erase(param.name());
  std::erase_if(unused, ignored);
  if (!unused.empty()) {
    throw InputError(fmt::format(
        "{}: the weights have {}{}, which this model does not. Do they belong together?",
        printable(config_.path()), quote(*unused.begin()),
        unused.size() == 1 ? "" : " and " + counted(unused.size() - 1, "other tensor")));
  }
  return std::move(program_);
}

}  // namespace sortie
