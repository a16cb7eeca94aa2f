#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/stubs/logging.h>

#include <algorithm>

#include "graph/load/job_forms.h"
#include "graph/load/text_file.h"

namespace sortie {
namespace {

using google::protobuf::FieldDescriptor;

enum WireType { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

// Walks the wire format as far as it is sound, which is as far as the parser would go. A job has
// no message that holds its own type, so the recursion is shallow.
void measure(std::string_view bytes, const google::protobuf::Descriptor& type, JobSize& size) {
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                                            static_cast<int>(bytes.size()));
  while (const uint32_t tag = in.ReadTag()) {
    const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3U));
    const uint32_t wire_type = tag & 7U;
    uint64_t value = wire_type == kFixed64 ? 8 : wire_type == kFixed32 ? 4 : 0;
    if ((wire_type == kVarint || wire_type == kSized) && !in.ReadVarint64(&value)) return;
    const std::string_view content =
        bytes.substr(in.CurrentPosition(), wire_type == kVarint ? 0 : value);
    in.Skip(static_cast<int>(content.size()));
    if (field != nullptr && field->is_packable() && wire_type == kSized) {
      size.numbers += std::ranges::count_if(content, [](uint8_t byte) { return byte < 0x80; });
    } else if (field != nullptr && wire_type == kVarint) {
      ++size.numbers;
    } else {
      ++size.objects;
      if (field != nullptr && field->message_type() != nullptr) {
        measure(content, *field->message_type(), size);
      }
    }
  }
}

}  // namespace

JobSource read_binary_job(const std::string& bytes, const std::string& path) {
  JobSource source{{}, SourceMap(path)};
  JobSize size;
  measure(bytes, *Job::descriptor(), size);
  if (size.is_too_large()) source.map.fail("", JobSize::refusal());
  const google::protobuf::LogSilencer silence;  // protobuf would log a string that is not UTF-8
  const bool parsed = source.job.ParseFromString(bytes);
  const bool has_unknown = !Job::GetReflection()->GetUnknownFields(source.job).empty();
  if ((!parsed || has_unknown) && !looks_binary(bytes)) {
    source.map.fail("",
                    "this file holds text, but its extension means a binary job. Rename it to "
                    "end in .pbtxt or .json.");
  }
  if (!parsed) {
    source.map.fail("",
                    "this is not a sortie.Job in binary form: it is cut short, damaged, or another "
                    "kind of file. If it is text in UTF-16, save it as UTF-8.");
  }
  const std::string problem = source.job.has_version() ? version_problem(source.job.version()) : "";
  if (!problem.empty()) source.map.fail("", problem);
  return source;
}

}  // namespace sortie
