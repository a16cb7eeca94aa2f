#include "runtime/io/safetensors_json.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Json = nlohmann::json;
using Event = Json::parse_event_t;

constexpr int kDeepest = 32;
constexpr size_t kMostKeys = 1 << 19;  // in one object
constexpr int64_t kMostValues = 1 << 22;
constexpr int64_t kMostInnerObjects = 1024;  // the library takes quadratic time for many of them
constexpr size_t kLongestComplaint = 200;

// The library's words, without their "[json.exception.parse_error.101] " and its echo of the text.
std::string complaint(const Json::exception& error) {
  std::string_view text = error.what();
  text.remove_prefix(text.find(' ') + 1);
  return printable(text.substr(0, std::min(text.find("; last read"), kLongestComplaint)));
}

// Visits the members of a JSON object one at a time, so that a large one is never held whole.
// Refuses repeated keys, of which the library would silently keep the last.
void for_each_member(std::string_view text,
                     const std::function<void(const std::string&, const Json&)>& visit) {
  if (text.find('\0') != std::string_view::npos) throw InputError("it has a zero byte in its JSON");
  // The library spells each control character out in its errors, in eight bytes.
  if (std::ranges::count_if(text, [](uint8_t byte) { return byte < ' '; }) > kMostValues) {
    throw InputError(fmt::format("its JSON is too large: it may have {} lines", kMostValues));
  }
  std::vector<std::set<std::string>> keys;
  std::string member;
  int64_t values = 0;
  int64_t inner_objects = 0;
  const auto on_event = [&](int depth, Event event, Json& value) {
    if (depth > kDeepest) throw InputError("its JSON nests too deeply");
    if (event == Event::value || event == Event::array_start) ++values;
    if (event == Event::object_start && depth > 1) ++inner_objects;
    if (values > kMostValues || inner_objects > kMostInnerObjects ||
        (!keys.empty() && keys.back().size() > kMostKeys)) {
      throw InputError(
          fmt::format("its JSON is too large: it may have {} names, {} values and {} inner objects",
                      kMostKeys, kMostValues, kMostInnerObjects));
    }
    if (event == Event::object_start) keys.emplace_back();
    if (event == Event::object_end) keys.pop_back();
    if (event == Event::key) {
      const auto& key = value.get_ref<const std::string&>();
      if (!keys.back().insert(key).second) throw InputError(quote(key) + " appears twice");
      if (depth == 1) member = key;
    } else if (depth == 0 && event != Event::object_start && event != Event::object_end) {
      throw InputError("it is not a JSON object");
    } else if (depth == 1 && event != Event::object_start && event != Event::array_start) {
      visit(member, value);
      return event != Event::object_end;
    }
    return true;
  };
  try {
    [[maybe_unused]] const Json leftovers = Json::parse(text, on_event);
  } catch (const Json::exception& error) {
    throw InputError("it is not valid JSON: " + complaint(error));
  }
}

std::map<std::string, std::string> string_map(const std::string& name, const Json& object) {
  if (!object.is_object()) throw InputError(quote(name) + " must map strings to strings");
  std::map<std::string, std::string> strings;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (!value.is_string()) {
      throw InputError(fmt::format("{} in {} must be a string", quote(key), quote(name)));
    }
    strings.emplace(key, value.get_ref<const std::string&>());
  }
  return strings;
}

std::vector<int64_t> counts(const std::string& name, const Json& entry, const char* field) {
  const auto list = entry.find(field);
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
  };
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    throw InputError(fmt::format("tensor {} needs {}, a list of integers from 0 to 2^63 - 1",
                                 quote(name), quote(field)));
  }
  return list->get<std::vector<int64_t>>();
}

StoredTensor tensor_from(const std::string& name, const Json& entry) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) {
    throw InputError(fmt::format("tensor {} needs \"dtype\", a string", quote(name)));
  }
  const std::vector<int64_t> offsets = counts(name, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw InputError(fmt::format("the data_offsets of {} are not [begin, end]", quote(name)));
  }
  return {name, dtype->get<std::string>(), counts(name, entry, "shape"), offsets[0],
          offsets[1] - offsets[0]};
}

}  // namespace

SafetensorsHeader parse_safetensors_header(const std::string& path, std::string_view text) {
  SafetensorsHeader header;
  try {
    for_each_member(text, [&](const std::string& name, const Json& value) {
      if (name != kMetadataKey) {
        header.tensors.push_back(tensor_from(name, value));
      } else if (!value.is_null()) {  // MLX writes null for no metadata
        header.metadata = string_map(name, value);
      }
    });
  } catch (const InputError& error) {
    throw InputError(about_file(path, fmt::format("the header is damaged: {}.", error.what())));
  }
  return header;
}

std::map<std::string, std::string> parse_weight_map(const std::string& path,
                                                    std::string_view text) {
  std::map<std::string, std::string> files;
  try {
    for_each_member(text, [&](const std::string& name, const Json& value) {
      if (name == "weight_map") files = string_map(name, value);
    });
    if (files.empty()) throw InputError("it has no \"weight_map\" from tensors to files");
  } catch (const InputError& error) {
    throw InputError(
        about_file(path, fmt::format("not a valid index of weights: {}.", error.what())));
  }
  return files;
}

std::string json_string(const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::type_error&) {
    throw InputError(fmt::format("the name {} is not UTF-8, so it cannot be saved.", quote(text)));
  }
}

}  // namespace sortie
