#include "runtime/io/weights_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <set>

#include "base/text.h"
#include "runtime/io/encoding.h"
#include "runtime/io/safetensors_json.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

// Each is open until all are complete, and a process usually may have 1024.
constexpr size_t kMostShards = 800;

int64_t bytes_of(const TensorType& type) {
  return type.shape.elements() * static_cast<int64_t>(size_of(type.dtype));
}

}  // namespace

bool is_weights_file(std::string_view name) {
  const auto fits = [](char found, char wanted) {
    return wanted == '#' ? found >= '0' && found <= '9' : found == wanted;
  };
  return name == kWholeWeightsFile || name == kWeightsIndexFile ||
         std::ranges::equal(name, std::string_view("model-#####-of-#####.safetensors"), fits);
}

WeightsWriter::WeightsWriter(std::string folder, const std::vector<Entry>& entries,
                             int64_t shard_bytes)
    : folder_(std::move(folder)), contents_(1) {
  SafetensorsWriter::check_names(entries);
  int64_t filled = 0;
  for (const Entry& entry : entries) {
    if (filled > 0 && bytes_of(entry.type) > shard_bytes - filled) {
      contents_.emplace_back();
      filled = 0;
    }
    places_.push_back({.file = static_cast<int>(contents_.size()) - 1,
                       .entry = static_cast<int>(contents_.back().size())});
    contents_.back().push_back(entry);
    filled += bytes_of(entry.type);
  }
  if (contents_.size() > kMostShards) {
    throw InputError(fmt::format(
        "save_shard_bytes is {}, which would make {} files. Raise it to get at most {}.",
        shard_bytes, contents_.size(), kMostShards));
  }
}

std::string WeightsWriter::path() const {
  return in_folder(contents_.size() == 1 ? kWholeWeightsFile : kWeightsIndexFile);
}

void WeightsWriter::write(int entry, int64_t first, std::span<const std::byte> values) {
  open();
  Place& place = places_.at(entry);
  const DType dtype = contents_[place.file][place.entry].type.dtype;
  if (dtype != DType::kF32) {
    narrowed_.resize(values.size() / sizeof(float));
    if (!narrow(values.data(), dtype, narrowed_)) place.overflowed = true;
    values = std::as_bytes(std::span(narrowed_));
  }
  files_[place.file].write(place.entry, first * static_cast<int64_t>(size_of(dtype)), values);
}

std::vector<std::string> WeightsWriter::overflowed() const {
  std::vector<std::string> names;
  for (const Place& place : places_) {
    if (place.overflowed) names.push_back(contents_[place.file][place.entry].name);
  }
  return names;
}

void WeightsWriter::publish() {
  open();
  std::optional<StagedFile> index;
  if (files_.size() > 1) {
    const std::string text = index_text();
    index.emplace(path()).file().write(0, std::as_bytes(std::span(text)));
    index->file().sync();
  }
  // A full disk may show only now, and must not leave new shards among old ones.
  for (const SafetensorsWriter& file : files_) file.sync();
  // Shards are replaced one by one. Without an index, a mix that a kill leaves cannot be loaded.
  std::error_code ignored;  // the renames will say more
  if (index && fs::exists(in_folder(name_of_file(0)), ignored)) fs::remove(path(), ignored);
  for (SafetensorsWriter& file : files_) file.publish();
  if (index) index->publish();
  remove_earlier_weights();
}

std::string WeightsWriter::name_of_file(size_t file) const {
  if (contents_.size() == 1) return std::string(kWholeWeightsFile);
  return fmt::format("model-{:05}-of-{:05}.safetensors", file + 1, contents_.size());
}

std::string WeightsWriter::in_folder(std::string_view name) const {
  return fs::path(folder_) / name;
}

std::string WeightsWriter::index_text() const {
  std::vector<std::string> lines;
  int64_t bytes = 0;
  for (const Place& place : places_) {
    const Entry& entry = contents_[place.file][place.entry];
    lines.push_back(
        fmt::format(R"(    {}: "{}")", json_string(entry.name), name_of_file(place.file)));
    bytes += bytes_of(entry.type);
  }
  return fmt::format(
      "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{\n{}\n  }}\n}}\n", bytes,
      join(lines, ",\n"));
}

// Not before the first piece, so that a run that is killed while it trains leaves no partial file.
void WeightsWriter::open() {
  while (files_.size() < contents_.size()) {
    files_.emplace_back(in_folder(name_of_file(files_.size())), contents_[files_.size()]);
  }
}

// Loaders prefer a whole file to an index, so an earlier one would hide the new shards.
void WeightsWriter::remove_earlier_weights() const {
  std::set<std::string> current{fs::path(path()).filename()};
  for (size_t file = 0; file < contents_.size(); ++file) current.insert(name_of_file(file));
  std::vector<fs::path> earlier;
  std::error_code error;
  for (fs::directory_iterator entry(folder_, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (is_weights_file(name) && !current.contains(name)) earlier.push_back(entry->path());
  }
  for (const fs::path& file : earlier) {
    if (fs::remove(file, error) || !error) continue;
    throw RunError(about_file(
        file.native(), fmt::format("cannot remove these earlier weights: {}. The new ones are {}.",
                                   error.message(), printable(path()))));
  }
}

}  // namespace sortie
