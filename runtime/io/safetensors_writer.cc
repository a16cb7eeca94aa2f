#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "base/text.h"
#include "base/types.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/safetensors_json.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Entry = SafetensorsWriter::Entry;

// Wide types go first, which aligns every tensor for readers that map the file.
std::vector<Range> lay_out(const std::vector<Entry>& entries) {
  std::vector<Range> places(entries.size());
  int64_t end = 0;
  for (size_t width = sizeof(int64_t); width > 0; width /= 2) {
    for (size_t i = 0; i < entries.size(); ++i) {
      if (size_of(entries[i].type.dtype) != width) continue;
      places[i] = {end, entries[i].bytes()};
      end = places[i].end();
    }
  }
  return places;
}

std::string header_of(const std::vector<Entry>& entries, const std::vector<Range>& places) {
  // transformers refuses a file that does not state its format.
  std::string text = fmt::format(R"({{"{}":{{"format":"pt"}})", kMetadataKey);
  for (size_t i = 0; i < entries.size(); ++i) {
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                        json_string(entries[i].name), name_of(entries[i].type.dtype),
                        to_string(entries[i].type.shape), places[i].begin, places[i].end());
  }
  text += '}';
  text.resize(round_up(std::ssize(text), sizeof(int64_t)), ' ');
  return text;
}

}  // namespace

std::string SafetensorsWriter::preamble(const std::vector<Entry>& entries) {
  const std::string header = header_of(entries, lay_out(entries));
  const int64_t length = std::ssize(header);
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

void SafetensorsWriter::check_names(const std::vector<Entry>& entries) {
  std::set<std::string> seen;
  for (const Entry& entry : entries) {
    if (entry.name == kMetadataKey) {
      throw InputError(fmt::format("safetensors files reserve the name {}. Rename that tensor.",
                                   quote(entry.name)));
    }
    if (!seen.insert(json_string(entry.name)).second) {
      throw InputError(fmt::format("tensor {} would be saved twice.", quote(entry.name)));
    }
  }
}

SafetensorsWriter::SafetensorsWriter(const std::string& path, const std::vector<Entry>& entries)
    : staged_(path), places_(lay_out(entries)) {
  check_names(entries);
  const std::string head = preamble(entries);
  staged_.file().write(0, std::as_bytes(std::span(head)));
  for (Range& place : places_) place.begin += std::ssize(head);
}

void SafetensorsWriter::write(int entry, int64_t first_byte, std::span<const std::byte> bytes) {
  const Range place = places_.at(entry);
  if (first_byte < 0 || std::ssize(bytes) > place.size - first_byte) {
    throw std::out_of_range(about_file(staged_.file().path(), "a write beyond its tensor"));
  }
  staged_.file().write(place.begin + first_byte, bytes);
}

}  // namespace sortie
