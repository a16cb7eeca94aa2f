#include "graph/load/scalar_field.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

#include "base/text.h"
#include "graph/load/text_file.h"

namespace sortie {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Reflection;

constexpr double kLargestExactInteger = 0x1p53;

template <typename Number>
std::optional<Number> parse(const std::string& text) {
  Number number{};
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, number);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return number;
}

// JSON may quote any scalar. Text quotes only strings, and has words for infinity and NaN.
bool may_be_unquoted(const Literal& literal, Syntax syntax) {
  return literal.kind != Literal::kString || syntax == Syntax::kJson;
}

template <typename Integer>
std::optional<Integer> to_integer(const Literal& literal, Syntax syntax) {
  if (!may_be_unquoted(literal, syntax)) return std::nullopt;
  if (const auto integer = parse<Integer>(literal.text)) return integer;
  if (syntax == Syntax::kText) return std::nullopt;
  const std::optional<double> real = parse<double>(literal.text);  // JSON allows 5.0 and 1e3
  if (!real || std::abs(*real) >= kLargestExactInteger || *real != std::trunc(*real)) {
    return std::nullopt;
  }
  return parse<Integer>(std::to_string(static_cast<int64_t>(*real)));
}

std::optional<double> to_double(const Literal& literal, Syntax syntax) {
  return may_be_unquoted(literal, syntax) ? parse<double>(literal.text) : std::nullopt;
}

std::optional<bool> to_bool(const Literal& literal, Syntax syntax) {
  if (!may_be_unquoted(literal, syntax)) return std::nullopt;
  const std::string& text = literal.text;
  const bool loose = syntax == Syntax::kText;
  if (text == "true" || (loose && (text == "True" || text == "t" || text == "1"))) return true;
  if (text == "false" || (loose && (text == "False" || text == "f" || text == "0"))) return false;
  return std::nullopt;
}

std::optional<std::string> to_text(const Literal& literal) {
  if (literal.kind != Literal::kString) return std::nullopt;
  return literal.text;
}

std::optional<int> to_enum(const Field& field, const Literal& literal, Syntax syntax) {
  if (!may_be_unquoted(literal, syntax)) return std::nullopt;
  const std::optional<int> number = parse<int>(literal.text);
  const auto* value = number ? field.enum_type()->FindValueByNumber(*number)
                             : field.enum_type()->FindValueByName(literal.text);
  if (value == nullptr) return std::nullopt;
  return value->number();
}

std::vector<std::string> enum_names(const Field& field) {
  std::vector<std::string> names;
  for (int i = 0; i < field.enum_type()->value_count(); ++i) {
    const std::string& name = field.enum_type()->value(i)->name();
    if (!name.ends_with("_UNSPECIFIED")) names.push_back(name);
  }
  return names;
}

template <typename Value>
using Setter = void (Reflection::*)(google::protobuf::Message*, const Field*, Value) const;

template <typename Value>
bool store(google::protobuf::Message& message, const Field& field, std::optional<Value> value,
           Setter<Value> set, Setter<Value> add) {
  if (!value) return false;
  (message.GetReflection()->*(field.is_repeated() ? add : set))(&message, &field,
                                                                *std::move(value));
  return true;
}

bool is_integer(const Field& field) {
  return field.cpp_type() == Field::CPPTYPE_INT32 || field.cpp_type() == Field::CPPTYPE_INT64 ||
         field.cpp_type() == Field::CPPTYPE_UINT64;
}

}  // namespace

bool store_scalar(google::protobuf::Message& message, const Field& field, const Literal& literal,
                  Syntax syntax) {
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      return store(message, field, to_integer<int32_t>(literal, syntax), &Reflection::SetInt32,
                   &Reflection::AddInt32);
    case Field::CPPTYPE_INT64:
      return store(message, field, to_integer<int64_t>(literal, syntax), &Reflection::SetInt64,
                   &Reflection::AddInt64);
    case Field::CPPTYPE_UINT64:
      return store(message, field, to_integer<uint64_t>(literal, syntax), &Reflection::SetUInt64,
                   &Reflection::AddUInt64);
    case Field::CPPTYPE_DOUBLE:
      return store(message, field, to_double(literal, syntax), &Reflection::SetDouble,
                   &Reflection::AddDouble);
    case Field::CPPTYPE_BOOL:
      return store(message, field, to_bool(literal, syntax), &Reflection::SetBool,
                   &Reflection::AddBool);
    case Field::CPPTYPE_ENUM:
      return store(message, field, to_enum(field, literal, syntax), &Reflection::SetEnumValue,
                   &Reflection::AddEnumValue);
    case Field::CPPTYPE_STRING:
      return store<std::string>(message, field, to_text(literal), &Reflection::SetString,
                                &Reflection::AddString);
    default:
      return false;
  }
}

std::string explain_refusal(const Field& field, const Literal& literal, Syntax syntax) {
  const std::string name = quote(field.name());
  const bool quoted = literal.kind == Literal::kString;
  const std::string found = quoted ? quote(shortened(literal.text)) : shortened(literal.text);
  const bool stray_quotes = quoted && syntax == Syntax::kText;
  if (field.cpp_type() == Field::CPPTYPE_ENUM) {
    return fmt::format("{} cannot be {}.{}{}", name, found,
                       suggest(literal.text, enum_names(field)),
                       stray_quotes ? " Write it without quotes." : "");
  }
  if (is_integer(field) && !stray_quotes &&
      literal.text.find_first_not_of("-0123456789") == std::string::npos &&
      parse<double>(literal.text)) {
    return fmt::format("{} is out of range for {}, which is of type {}.", found, name,
                       field.type_name());
  }
  return fmt::format("{} takes {}, not {}{}.", name, describe_type(field),
                     quoted ? "the string " : "", found);
}

std::string describe_type(const Field& field) {
  if (is_integer(field)) return "a whole number";
  switch (field.cpp_type()) {
    case Field::CPPTYPE_BOOL:
      return "true or false";
    case Field::CPPTYPE_STRING:
      return "a string in quotes";
    case Field::CPPTYPE_ENUM:
      return "one of " + join(enum_names(field));
    case Field::CPPTYPE_MESSAGE:
      return "fields in braces";
    default:
      return "a number";
  }
}

std::optional<int64_t> integer_of(const Literal& literal, Syntax syntax) {
  return to_integer<int64_t>(literal, syntax);
}

}  // namespace sortie
