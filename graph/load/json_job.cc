// Protobuf's JSON mapping, over nlohmann's event parser.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "graph/load/job_assembler.h"
#include "graph/load/job_forms.h"
#include "graph/load/text_file.h"

namespace sortie {
namespace {

using Json = nlohmann::json;

class JsonReader final : public Json::json_sax_t {
 public:
  JsonReader(std::string_view text, const std::string& path)
      : text_(text), stream_(std::string(text)), lines_(text), job_(path, Syntax::kJson) {}

  JobSource read() {
    Json::sax_parse(stream_, this);
    return job_.finish();
  }

  bool null() override { return scalar(Literal::kWord, "null"); }
  bool boolean(bool value) override { return scalar(Literal::kWord, value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return number(std::to_string(value)); }
  bool number_unsigned(uint64_t value) override { return number(std::to_string(value)); }
  bool string(std::string& value) override { return scalar(Literal::kString, std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }

  bool number_float(double /*value*/, const std::string& written) override {
    std::string text = written;
    std::ranges::replace(text, ',', '.');  // the parser spells it in the process's locale
    return number(std::move(text));
  }

  bool key(std::string& name) override {
    job_.field(name, line());
    return true;
  }

  bool start_object(size_t /*size*/) override {
    if (objects_++ > 0) job_.open_message(line());
    return true;
  }

  bool end_object() override {
    if (--objects_ > 0) job_.close_message();
    return true;
  }

  bool start_array(size_t /*size*/) override {
    require_object();
    job_.open_list(line());
    return true;
  }

  bool end_array() override {
    job_.close_list();
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    job_.fail(line(), explain_json_error(error.what(), text_, line()));
  }

 private:
  // Of the last character read. After a number that is the next one, which is on the same line.
  int line() {
    const std::streamoff read = stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    return lines_.line_at(std::max<std::streamoff>(read, 1) - 1);
  }

  void require_object() {
    if (objects_ == 0) job_.fail(line(), R"(a job in JSON is one object, which starts with "{".)");
  }

  bool number(std::string text) { return scalar(Literal::kNumber, std::move(text)); }

  bool scalar(Literal::Kind kind, std::string text) {
    require_object();
    job_.value({kind, std::move(text)}, line());
    return true;
  }

  std::string_view text_;
  std::istringstream stream_;
  LineCounter lines_;
  JobAssembler job_;
  int objects_ = 0;
};

}  // namespace

JobSource read_json_job(std::string_view text, const std::string& path) {
  return JsonReader(text, path).read();
}

}  // namespace sortie
