#include "graph/load/job_assembler.h"

#include <fmt/core.h>

#include "base/text.h"
#include "graph/load/scalar_field.h"
#include "graph/load/text_file.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

constexpr int64_t kFormatVersion = 1;
constexpr int kDeepest = 32;
constexpr int kMostLinesKept = 1 << 18;

const FieldDescriptor* find_field(const Descriptor& type, const std::string& name, Syntax syntax) {
  const FieldDescriptor* field = type.FindFieldByName(name);
  return field != nullptr || syntax == Syntax::kText ? field : type.FindFieldByCamelcaseName(name);
}

std::string path_of(const std::string& parent, const FieldDescriptor& field) {
  return parent.empty() ? field.name() : parent + '.' + field.name();
}

}  // namespace

std::optional<std::string> version_problem(int64_t version) {
  if (version == kFormatVersion) return std::nullopt;
  return fmt::format("this job has format version {}, and Sortie {} reads only version {}.{}",
                     version, SORTIE_VERSION, kFormatVersion,
                     version > kFormatVersion ? " Use a later release of Sortie." : "");
}

JobAssembler::JobAssembler(const std::string& path, Syntax syntax)
    : path_(path), syntax_(syntax), source_{{}, SourceMap(path)} {
  push(&source_.job, "", 0);
}

void JobAssembler::field(const std::string& name, int line) {
  at_version_ = depth_ == 0 && name == "version";
  if (problem_) return;
  Frame& frame = frames_.back();
  frame.field = find_field(*frame.message->GetDescriptor(), name, syntax_);
  if (frame.field == nullptr) return note_problem(line, explain_unknown(name));
  claim(*frame.field, line);
}

void JobAssembler::value(const Literal& literal, int line) {
  if (const auto version = at_version_ ? integer_of(literal, syntax_) : std::nullopt) {
    if (const auto cause = version_problem(*version)) {
      problem_.reset();
      fail(line, *cause);
    }
  }
  if (problem_) return;
  const Frame& frame = frames_.back();
  const bool null = syntax_ == Syntax::kJson && literal.kind == Literal::kWord &&
                    literal.text == "null" && !frame.in_list;
  if (null) return;
  count(frame.field->cpp_type() == Field::CPPTYPE_STRING ? size_.objects : size_.numbers, line);
  const auto* choice = frame.field->real_containing_oneof();
  const auto* rival = choice == nullptr ? nullptr
                                        : frame.message->GetReflection()->GetOneofFieldDescriptor(
                                              *frame.message, choice);
  if (rival != nullptr) {
    return note_problem(line, fmt::format("{} has both {} and {}. Keep one of them.", frame.path,
                                          quote(rival->name()), quote(frame.field->name())));
  }
  if (frame.field->is_repeated()) place_element(line);
  if (!store_scalar(*frame.message, *frame.field, literal, syntax_)) {
    note_problem(line, explain_refusal(*frame.field, literal, syntax_));
  }
}

void JobAssembler::open_message(int line) {
  descend(line);
  if (problem_) return;
  const Frame& frame = frames_.back();
  if (frame.field->message_type() == nullptr) return note_wrong_type("braces", line);
  count(size_.objects, line);
  const google::protobuf::Reflection& reflection = *frame.message->GetReflection();
  if (frame.field->is_repeated()) {
    std::string path = place_element(line);
    push(reflection.AddMessage(frame.message, frame.field), std::move(path), line);
  } else {
    push(reflection.MutableMessage(frame.message, frame.field), path_of(frame.path, *frame.field),
         frame.first_lines[frame.field->index()]);
  }
}

void JobAssembler::close_message() {
  --depth_;
  if (!problem_) frames_.pop_back();
}

void JobAssembler::open_list(int line) {
  descend(line);
  if (problem_) return;
  Frame& frame = frames_.back();
  if (frame.in_list) return note_wrong_type("a list inside a list", line);
  if (!frame.field->is_repeated()) return note_wrong_type("a list", line);
  frame.in_list = true;
}

void JobAssembler::close_list() {
  --depth_;
  frames_.back().in_list = false;
}

void JobAssembler::fail(int line, const std::string& cause) {
  note_problem(line, cause);
  throw InputError(*problem_);
}

JobSource JobAssembler::finish() {
  if (problem_) throw InputError(*problem_);
  return std::move(source_);
}

void JobAssembler::note_problem(int line, const std::string& cause) {
  if (!problem_) problem_ = fmt::format("{}:{}: {}", printable(path_), line, cause);
}

void JobAssembler::note_wrong_type(std::string_view found, int line) {
  const Field& field = *frames_.back().field;
  note_problem(
      line, fmt::format("{} takes {}, not {}.", quote(field.name()), describe_type(field), found));
}

void JobAssembler::count(int64_t& tally, int line) {
  ++tally;
  if (const auto cause = size_.problem()) fail(line, *cause);
}

// In the rest of a vast job, errors point at what encloses their field.
void JobAssembler::set_line(const std::string& path, int line) {
  if (lines_kept_++ < kMostLinesKept) source_.map.set_line(path, line);
}

void JobAssembler::descend(int line) {
  at_version_ = false;
  if (++depth_ > kDeepest) fail(line, "this is nested too deeply to be a job.");
}

void JobAssembler::push(google::protobuf::Message* message, std::string path, int line) {
  frames_.push_back(
      {message, std::move(path), line, std::vector<int>(message->GetDescriptor()->field_count())});
}

std::string JobAssembler::explain_unknown(const std::string& name) const {
  const Frame& frame = frames_.back();
  const Descriptor& type = *frame.message->GetDescriptor();
  const std::string unknown = fmt::format(
      "{} has no field {}.", frame.path.empty() ? "a job" : frame.path, quote(shortened(name)));
  std::vector<std::string> names;
  std::vector<std::string> homes;
  for (int i = 0; i < type.field_count(); ++i) {
    const Field& field = *type.field(i);
    names.push_back(field.name());
    if (field.message_type() != nullptr && find_field(*field.message_type(), name, syntax_)) {
      homes.push_back(quote(field.name()));
    }
  }
  if (!homes.empty()) return fmt::format("{} It belongs in {}.", unknown, join(homes, " or "));
  if (frames_.size() > 1) {
    const Descriptor& outer = *frames_[frames_.size() - 2].message->GetDescriptor();
    if (find_field(outer, name, syntax_) != nullptr) {
      return fmt::format(R"({} It belongs one level up: is the "{{" of line {} closed too late?)",
                         unknown, frame.line);
    }
  }
  return unknown + suggest(name, names);
}

// The map falls back on what encloses a field, so only a field on another line needs an entry.
void JobAssembler::claim(const Field& field, int line) {
  Frame& frame = frames_.back();
  int& first_line = frame.first_lines[field.index()];
  if (first_line == 0) {
    first_line = line;
    if (line != frame.line) set_line(path_of(frame.path, field), line);
  } else if (!field.is_repeated() || syntax_ == Syntax::kJson) {
    note_problem(line, fmt::format("{} is given twice: it is also on line {}. Keep one of them.",
                                   quote(field.name()), first_line));
  }
}

// Records the line of the next element of a repeated field, and returns its path.
std::string JobAssembler::place_element(int line) {
  const Frame& frame = frames_.back();
  const int index = frame.message->GetReflection()->FieldSize(*frame.message, frame.field);
  std::string path = fmt::format("{}[{}]", path_of(frame.path, *frame.field), index);
  if (line != frame.first_lines[frame.field->index()]) set_line(path, line);
  return path;
}

}  // namespace sortie
