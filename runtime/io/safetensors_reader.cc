#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>

#include "base/text.h"
#include "base/types.h"
#include "runtime/io/encoding.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/safetensors_json.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kLongestHeader = 100'000'000;

[[noreturn]] void refuse_cut_off(const InputFile& file, uint64_t promised) {
  refuse(file, fmt::format("the file is cut off: it has {} bytes, and its header calls for {}. "
                           "Copy or download it again.",
                           file.size(), promised));
}

// The file must have at least kLengthBytes.
uint64_t stated_length(const InputFile& file) {
  uint64_t length = 0;
  std::memcpy(&length, file.head().data(), sizeof length);
  return length;
}

bool starts_like_pickle(std::string_view head) {
  return head.size() >= 2 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5;
}

[[noreturn]] void refuse_other_format(const InputFile& file) {
  const std::string_view format =
      starts_like_pickle(file.head()) ? "a Python pickle" : foreign_format(file.head());
  if (!format.empty()) {
    refuse(file, fmt::format("this is {}, not a safetensors file. Save the tensors with "
                             "safetensors.torch.save_file.",
                             format));
  }
  if (file.size() <= kLengthBytes) {
    refuse(file, fmt::format("the file is cut off, or not safetensors: it has only {}.",
                             counted(file.size(), "byte")));
  }
  if (file.head()[kLengthBytes] != '{') {
    refuse(file, "this is not a safetensors file: no JSON header starts at byte 8.");
  }
  refuse(file, fmt::format("the header is damaged: it claims {} bytes, and the limit is {}.",
                           stated_length(file), kLongestHeader));
}

std::string read_header(const InputFile& file) {
  if (!starts_like_safetensors(file)) refuse_other_format(file);
  const auto length = static_cast<int64_t>(stated_length(file));
  if (kLengthBytes + length > file.size()) refuse_cut_off(file, kLengthBytes + length);
  std::string text(length, ' ');
  file.read(kLengthBytes, std::as_writable_bytes(std::span(text)));
  return text;
}

// Absent for a dtype newer than this list, whose tensors then go unchecked and unread.
std::optional<int64_t> bits_of(std::string_view dtype) {
  if (const std::optional encoding = encoding_named(dtype)) return 8 * size_of(*encoding);
  if (dtype == "U64" || dtype == "C64") return 64;
  if (dtype.starts_with("F8_")) return 8;
  if (dtype.starts_with("F6_")) return 6;
  if (dtype == "F4") return 4;
  return std::nullopt;
}

void check_size(const InputFile& file, const StoredTensor& tensor) {
  const std::optional width = bits_of(tensor.dtype);
  if (!width) return;
  const auto refuse_size = [&](std::string_view cause) {
    refuse(file, fmt::format("the header is damaged: tensor {} is {}, which {}.",
                             quote(tensor.name), tensor.describe(), cause));
  };
  // Zeros are left out, so that no partial product of an accepted shape can overflow.
  int64_t bits = *width;
  for (const int64_t dim : tensor.shape) {
    if (dim > 0 && __builtin_mul_overflow(bits, dim, &bits)) refuse_size("is too large");
  }
  if (std::ranges::count(tensor.shape, 0) > 0) bits = 0;
  if (bits % 8 != 0) refuse_size("does not fill whole bytes");
  if (bits / 8 != tensor.bytes) {
    refuse_size(fmt::format("takes {}, but its data_offsets span {}", counted(bits / 8, "byte"),
                            tensor.bytes));
  }
}

// The tensors must cover the data exactly. Reorders them.
void check_coverage(const InputFile& file, int64_t data_start, std::vector<StoredTensor>& tensors) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::tie(tensor.offset, tensor.bytes);
  });
  int64_t end = 0;
  const StoredTensor* last = nullptr;
  for (const StoredTensor& tensor : tensors) {
    if (last != nullptr && tensor.offset < end) {
      refuse(file, fmt::format("the header is damaged: tensors {} and {} overlap.",
                               quote(last->name), quote(tensor.name)));
    }
    if (tensor.offset > end) {
      refuse(file, fmt::format("the header is damaged: it leaves a gap of {} before tensor {}.",
                               counted(tensor.offset - end, "byte"), quote(tensor.name)));
    }
    end += tensor.bytes;
    last = &tensor;
  }
  const int64_t data_bytes = file.size() - data_start;
  if (end > data_bytes) refuse_cut_off(file, static_cast<uint64_t>(end) + data_start);
  if (end < data_bytes) {
    refuse(file, fmt::format("the file is damaged: it has {} after its last tensor.",
                             counted(data_bytes - end, "byte")));
  }
}

}  // namespace

std::optional<TensorType> StoredTensor::type() const {
  const std::optional known = dtype_named(dtype);
  if (!known || shape.size() > Shape::kMaxRank) return std::nullopt;
  return TensorType{*known, shape_from(shape)};
}

std::string StoredTensor::describe() const {
  std::vector<std::string> dims;
  for (const int64_t dim : shape) {
    dims.push_back(dims.size() < Shape::kMaxRank ? std::to_string(dim) : "...");
    if (dims.size() > Shape::kMaxRank) break;
  }
  return fmt::format("{} [{}]", printable(dtype), join(dims));
}

bool starts_like_safetensors(const InputFile& file) {
  return file.size() > kLengthBytes && file.head()[kLengthBytes] == '{' &&
         stated_length(file) <= kLongestHeader;
}

SafetensorsReader::SafetensorsReader(InputFile file) : file_(std::move(file)) {
  const std::string text = read_header(file_);
  SafetensorsHeader header = parse_safetensors_header(file_.path(), text);
  metadata_ = std::move(header.metadata);
  tensors_ = std::move(header.tensors);

  const int64_t data_start = kLengthBytes + std::ssize(text);
  for (const StoredTensor& tensor : tensors_) check_size(file_, tensor);
  check_coverage(file_, data_start, tensors_);
  for (StoredTensor& tensor : tensors_) tensor.offset += data_start;
  std::ranges::sort(tensors_, {}, &StoredTensor::name);
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names(tensors_.size());
  std::ranges::transform(tensors_, names.begin(), &StoredTensor::name);
  return names;
}

const StoredTensor* SafetensorsReader::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, std::less(), &StoredTensor::name);
  return found != tensors_.end() && found->name == name ? &*found : nullptr;
}

const StoredTensor& SafetensorsReader::at(std::string_view name) const {
  if (const StoredTensor* tensor = find(name)) return *tensor;
  refuse(file_, fmt::format("there is no tensor {}.{}", quote(name), suggest(name, names())));
}

void SafetensorsReader::read(const StoredTensor& tensor, int64_t first_byte,
                             std::span<std::byte> out) const {
  if (first_byte < 0 || std::ssize(out) > tensor.bytes - first_byte) {
    throw std::out_of_range("a read beyond tensor " + quote(tensor.name));
  }
  file_.read(tensor.offset + first_byte, out);
}

}  // namespace sortie
