// Protobuf's text format, over protobuf's own tokenizer.
#include <fmt/core.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <cctype>
#include <limits>

#include "base/text.h"
#include "graph/load/job_assembler.h"
#include "graph/load/job_forms.h"
#include "graph/load/text_file.h"

namespace sortie {
namespace {

using google::protobuf::io::Tokenizer;

struct FirstError : google::protobuf::io::ErrorCollector {
  void AddError(int zero_based_line, int /*column*/, const std::string& message) override {
    if (line != 0) return;
    line = zero_based_line + 1;
    cause = message;
  }

  int line = 0;
  std::string cause;
};

std::string reword_tokenizer_error(std::string cause) {
  if (cause.starts_with("Interpreting non ascii")) return "only strings may have non-ASCII text.";
  if (cause.starts_with("String literals cannot") || cause.starts_with("Unexpected end of str")) {
    return "a string is not closed on this line.";
  }
  if (cause.starts_with("Invalid escape") || cause.find("escape sequence") != std::string::npos) {
    return R"(a string has an unknown escape. Write "/" in a path, and "\\" for a backslash.)";
  }
  cause[0] = static_cast<char>(std::tolower(cause[0]));
  return cause;
}

class TextReader {
 public:
  TextReader(std::string_view text, const std::string& path)
      : text_(text),
        stream_(text.data(), static_cast<int>(text.size())),
        tokens_(&stream_, &error_),
        job_(path, Syntax::kText) {
    tokens_.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
    tokens_.set_allow_f_after_float(true);
  }

  JobSource read() {
    advance();
    while (!at(Tokenizer::TYPE_END)) read_field();
    return job_.finish();
  }

 private:
  const std::string& token() { return tokens_.current().text; }
  int line() { return tokens_.current().line + 1; }
  bool at(Tokenizer::TokenType type) { return tokens_.current().type == type; }
  bool at_message() { return token() == "{" || token() == "<"; }

  void advance() {
    tokens_.Next();
    if (error_.line != 0) fail(error_.line, reword_tokenizer_error(error_.cause));
  }

  bool take(std::string_view symbol) {
    if (token() != symbol) return false;
    advance();
    return true;
  }

  [[noreturn]] void fail(int where, const std::string& cause) {
    job_.fail(where, cause + explain_lookalike(text_, where));
  }

  [[noreturn]] void expected(const std::string& what) {
    if (at(Tokenizer::TYPE_END)) {
      fail(tokens_.previous().line + 1, fmt::format("expected {}, but the file ends.", what));
    }
    const std::string shown = shortened(token());
    fail(line(),
         fmt::format("expected {}, found {}.{}", what,
                     at(Tokenizer::TYPE_STRING) ? "the string " + printable(shown) : quote(shown),
                     token() == "/" ? R"( Comments start with "#".)" : ""));
  }

  void read_field() {
    if (!at(Tokenizer::TYPE_IDENTIFIER)) expected("a field name");
    const std::string name = token();
    const int name_line = line();
    job_.field(name, name_line);
    advance();
    const bool colon = take(":");
    if (token() == "[") {
      read_list();
    } else if (at_message()) {
      read_message(name_line);
    } else if (colon) {
      read_scalar();
    } else {
      expected(fmt::format(R"(":" or "{{" after {})", quote(shortened(name))));
    }
    if (!take(",")) take(";");
  }

  void read_message(int first_line) {
    const std::string_view close = token() == "{" ? "}" : ">";
    job_.open_message(first_line);
    advance();
    while (!take(close)) {
      if (at(Tokenizer::TYPE_END)) {
        expected(fmt::format("{} to close line {}", quote(close), first_line));
      }
      read_field();
    }
    job_.close_message();
  }

  void read_list() {
    job_.open_list(line());
    advance();
    if (token() != "]") {
      do {
        at_message() ? read_message(line()) : read_scalar();
      } while (take(","));
    }
    if (!take("]")) expected(R"("," or "]")");
    job_.close_list();
  }

  void read_scalar() {
    const int first_line = line();
    if (at(Tokenizer::TYPE_STRING)) {
      Literal literal{Literal::kString};
      for (; at(Tokenizer::TYPE_STRING); advance()) {
        Tokenizer::ParseStringAppend(token(), &literal.text);
      }
      return job_.value(literal, first_line);
    }
    const std::string sign = take("-") ? "-" : "";
    const Literal::Kind kind = at(Tokenizer::TYPE_IDENTIFIER) ? Literal::kWord : Literal::kNumber;
    job_.value({kind, sign + (kind == Literal::kWord ? token() : decimal())}, first_line);
    advance();
  }

  std::string decimal() {
    std::string text = token();
    if (at(Tokenizer::TYPE_FLOAT)) {
      if (text.ends_with('f') || text.ends_with('F')) text.pop_back();
      return text;
    }
    if (!at(Tokenizer::TYPE_INTEGER)) expected("a value");
    uint64_t value = 0;
    if (!Tokenizer::ParseInteger(text, std::numeric_limits<uint64_t>::max(), &value)) return text;
    // The format reads 010 as 8, and [1,024] as [1, 20]. Nobody means that.
    if (value > 7 && text[0] == '0' && std::isdigit(text[1]) != 0) {
      fail(line(), fmt::format("{} would be read in octal, as {}. Leave out the leading zero.",
                               shortened(text), value));
    }
    return std::to_string(value);
  }

  std::string_view text_;
  google::protobuf::io::ArrayInputStream stream_;
  FirstError error_;
  Tokenizer tokens_;
  JobAssembler job_;
};

}  // namespace

JobSource read_text_job(std::string_view text, const std::string& path) {
  return TextReader(text, path).read();
}

}  // namespace sortie
