#include <google/protobuf/util/json_util.h>

#include <stdexcept>

#include "base/printable_lines.h"
#include "graph/print/print.h"

namespace sortie {

std::string plan_to_json(const plan::Plan& plan) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = true;  // stage 0 and node 0 are values too
  std::string json;
  const auto status = google::protobuf::util::MessageToJsonString(plan, &json, options);
  if (!status.ok()) throw std::runtime_error("cannot write the plan as JSON: " + status.ToString());
  return printable_lines(json);
}

}  // namespace sortie
