#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/load/job_loader.h"
#include "graph/load/job_size.h"

namespace sortie {

enum class Syntax { kText, kJson };

// A scalar as it was written, before its field's type is known.
struct Literal {
  enum Kind { kNumber, kString, kWord };
  Kind kind = kWord;
  std::string text;  // a number in decimal, or a string's contents
};

// Fills a Job and its SourceMap from the fields that a reader meets, in order. Protobuf's own
// parsers cannot serve: they keep no line for a list's elements or for anything in JSON, and do not
// tell which message an unknown field was in.
//
// The first problem is held until finish(), and the rest is searched only for `version`: a job from
// a later release should be named as such, not by the first field that is new.
class JobAssembler {
 public:
  JobAssembler(const std::string& path, Syntax syntax);
  JobAssembler(const JobAssembler&) = delete;
  JobAssembler& operator=(const JobAssembler&) = delete;

  // Names the field of the open message that the next value, message or list is for.
  void field(const std::string& name, int line);
  void value(const Literal& literal, int line);
  void open_message(int line);
  void close_message();
  void open_list(int line);
  void close_list();

  // Ends the reading with a syntax error, unless there was an earlier problem.
  [[noreturn]] void fail(int line, const std::string& cause);

  // Throws InputError.
  JobSource finish();

 private:
  using Field = google::protobuf::FieldDescriptor;

  struct Frame {
    google::protobuf::Message* message = nullptr;
    std::string path;
    int line = 0;
    std::vector<int> first_lines;  // by field index; 0 until the field is given
    const Field* field = nullptr;
    bool in_list = false;
  };

  void note_problem(int line, const std::string& cause);
  void note_wrong_type(std::string_view found, int line);
  void count(int64_t& tally, int line);
  void set_line(const std::string& path, int line);
  void descend(int line);
  void push(google::protobuf::Message* message, std::string path, int line);
  std::string explain_unknown(const std::string& name) const;
  void claim(const Field& field, int line);
  std::string place_element(int line);

  std::string path_;
  Syntax syntax_;
  JobSource source_;
  std::vector<Frame> frames_;
  JobSize size_;
  int lines_kept_ = 0;
  int depth_ = 0;
  bool at_version_ = false;
  std::optional<std::string> problem_;
};

// Why a job of this version cannot be read; nothing if it can.
std::optional<std::string> version_problem(int64_t version);

}  // namespace sortie
