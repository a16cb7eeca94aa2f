// timings.json and the planner's costs: protobuf messages, stored as JSON.
#pragma once

#include <google/protobuf/message.h>

#include <string>

namespace sortie {

// The `version` of both formats.
inline constexpr int kTimingsVersion = 1;

// The file appears whole or not at all. Throws RunError.
void write_json_file(const std::string& path, const google::protobuf::Message& message);

// Throws InputError, also for a field that the message lacks unless `ignore_unknown` is set.
void read_json_file(const std::string& path, google::protobuf::Message& message,
                    bool ignore_unknown);

}  // namespace sortie
