#pragma once

#include <optional>
#include <string>

#include "graph/load/job_forms.h"

namespace sortie {

// A scalar as it was written, before its field's type is known.
struct Literal {
  enum Kind { kNumber, kString, kWord };
  Kind kind = kWord;
  std::string text;  // a number in decimal, or a string's contents
};

// Sets the field, or adds to it if it is repeated. False if the literal is not of its type.
bool store_scalar(google::protobuf::Message& message,
                  const google::protobuf::FieldDescriptor& field, const Literal& literal,
                  Syntax syntax);

// The sentences that say why store_scalar() refused.
std::string explain_refusal(const google::protobuf::FieldDescriptor& field, const Literal& literal,
                            Syntax syntax);

// Completes "it takes ...".
std::string describe_type(const google::protobuf::FieldDescriptor& field);

std::optional<int64_t> integer_of(const Literal& literal, Syntax syntax);

}  // namespace sortie
