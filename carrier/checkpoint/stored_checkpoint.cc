#include "carrier/checkpoint/stored_checkpoint.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "base/text.h"
#include "runtime/io/checksum.h"

namespace sortie {
namespace {

bool cover(std::vector<Range> ranges, int64_t elements) {
  std::ranges::sort(ranges, {}, &Range::begin);
  int64_t end = 0;
  for (const Range& range : ranges) {
    if (range.begin <= end) end = std::max(end, range.end());
  }
  return end == elements;
}

}  // namespace

StoredCheckpoint::StoredCheckpoint(std::string folder)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_)) {
  for (const checkpoint::Parameter& parameter : manifest_.parameters()) {
    for (const std::string& slot : parameter.slots()) sources_[tensor_name(parameter.name(), slot)];
  }
  for (const checkpoint::DelayLine& line : manifest_.delay_lines()) {
    sources_[tensor_name(line.name(), kDelayedSlot)];
  }
  for (const checkpoint::OpState& state : manifest_.op_states()) {
    sources_[tensor_name(piece_name(state), kOpStateSlot)];
  }
  for (const checkpoint::File& file : manifest_.files()) {
    const bool elsewhere = is_elsewhere(file);
    for (const checkpoint::Piece& piece : file.pieces()) {
      sources_[tensor_name(piece.parameter(), piece.slot())].push_back({&file, &piece, elsewhere});
    }
  }
}

bool StoredCheckpoint::has(const std::string& parameter, const std::string& slot) const {
  return sources_.contains(tensor_name(parameter, slot));
}

bool StoredCheckpoint::has_all_files() const {
  return std::ranges::all_of(manifest_.files(), [&](const checkpoint::File& file) {
    std::error_code error;
    return std::filesystem::exists(path_of(file), error);
  });
}

void StoredCheckpoint::verify(int readers, int reader, const std::function<void()>& working) {
  std::vector<std::byte> buffer;
  int number = 0;
  for (const checkpoint::File& file : manifest_.files()) {
    if (is_elsewhere(file) || number++ % readers != reader) continue;
    for (const checkpoint::Piece& piece : file.pieces()) {
      Checksum checksum;
      const DType dtype = dtype_named(piece.dtype()).value_or(DType::kF32);
      for_each_piece(piece.elements(), [&](Range part) {
        working();
        buffer.resize(part.size * size_of(dtype));
        copy({&file, &piece, false}, part, dtype, buffer.data());
        checksum.add(buffer);
      });
      if (checksum.digits() == piece.checksum()) continue;
      throw DamagedCheckpoint(about_file(
          path_of(file), fmt::format("tensor {} does not match its checksum.",
                                     quote(tensor_name(piece.parameter(), piece.slot())))));
    }
  }
}

void StoredCheckpoint::read(const std::string& parameter, const std::string& slot,
                            const Region& wanted, DType dtype, void* out) {
  std::vector<Range> filled;
  const checkpoint::File* lacking = nullptr;
  for (const Source& source : sources_of(parameter, slot)) {
    for_each_stretch(region_of(*source.piece), wanted, [&](const Stretch& stretch) {
      if (source.elsewhere) {
        lacking = source.file;
        return;
      }
      if (out != nullptr) {
        copy(source, {stretch.from, stretch.elements}, dtype,
             static_cast<std::byte*>(out) + stretch.to * size_of(dtype));
      }
      filled.push_back({stretch.to, stretch.elements});
    });
  }
  if (cover(std::move(filled), wanted.elements)) return;
  if (lacking != nullptr) {
    throw DamagedCheckpoint(about_file(
        path_of(*lacking),
        "no such file. The hosts that wrote this checkpoint shared no file system, so each has "
        "only some of its files. Copy them all into this folder."));
  }
  throw DamagedCheckpoint(about_file(
      folder_, fmt::format("no file has all of {}.", quote(tensor_name(parameter, slot)))));
}

std::string StoredCheckpoint::read_bytes(const std::string& name, const std::string& slot) {
  int64_t size = 0;
  for (const Source& source : sources_of(name, slot)) {
    size = std::max(size, region_of(*source.piece).run_at(source.piece->elements() - 1).end());
  }
  const Region all = Region::of(Range{0, size});
  read(name, slot, all, DType::kU8, nullptr);  // before the manifest's word costs memory
  std::string bytes(size, '\0');
  read(name, slot, all, DType::kU8, bytes.data());
  return bytes;
}

const std::vector<StoredCheckpoint::Source>& StoredCheckpoint::sources_of(
    const std::string& name, const std::string& slot) const {
  if (has(name, slot)) return sources_.at(tensor_name(name, slot));
  throw DamagedCheckpoint(
      about_file(folder_, fmt::format("it has no {}.", quote(tensor_name(name, slot)))));
}

std::string StoredCheckpoint::path_of(const checkpoint::File& file) const {
  return std::filesystem::path(folder_) / file.name();
}

bool StoredCheckpoint::is_elsewhere(const checkpoint::File& file) const {
  std::error_code error;
  return manifest_.folders() > 1 && !std::filesystem::exists(path_of(file), error);
}

const SafetensorsReader& StoredCheckpoint::open(const checkpoint::File& file) {
  if (const auto found = open_.find(file.name()); found != open_.end()) return found->second;
  if (open_.size() == kMostOpenFiles) open_.clear();
  return open_.try_emplace(file.name(), path_of(file)).first->second;
}

void StoredCheckpoint::copy(const Source& source, Range elements, DType dtype, std::byte* out) try {
  const SafetensorsReader& reader = open(*source.file);
  const StoredTensor& tensor =
      reader.at(tensor_name(source.piece->parameter(), source.piece->slot()));
  if (tensor.type() != TensorType{dtype, {source.piece->elements()}}) {
    throw InputError(about_file(reader.file().path(),
                                fmt::format("tensor {} is {}, which is not what the manifest says.",
                                            quote(tensor.name), tensor.describe())));
  }
  const size_t width = size_of(dtype);
  reader.read(tensor, static_cast<int64_t>(elements.begin * width), {out, elements.size * width});
} catch (const std::runtime_error& error) {
  throw DamagedCheckpoint(error.what());
}

}  // namespace sortie
