#include "runtime/io/npy.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "base/text.h"
#include "base/text_decoding.h"
#include "runtime/io/encoding.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr std::string_view kSignature = "\x93NUMPY";
constexpr uint32_t kLongestNpyHeader = 1 << 16;

// No id reaches 2^63, so a uint64 is read as an int64.
constexpr std::array<std::pair<std::string_view, Encoding>, 12> kTypes{{
    {"|b1", Encoding::kBool},
    {"|u1", Encoding::kU8},
    {"|i1", Encoding::kI8},
    {"<u2", Encoding::kU16},
    {"<i2", Encoding::kI16},
    {"<u4", Encoding::kU32},
    {"<i4", Encoding::kI32},
    {"<u8", Encoding::kI64},
    {"<i8", Encoding::kI64},
    {"<f2", Encoding::kF16},
    {"<f4", Encoding::kF32},
    {"<f8", Encoding::kF64},
}};

[[noreturn]] void refuse_header(const InputFile& file) {
  refuse(file, "its .npy header is cut off or damaged. Save the array again with np.save.");
}

// What stands between `lead` and the next `end`.
std::string_view value_in(const InputFile& file, std::string_view header, std::string_view lead,
                          char end) {
  const size_t at = header.find(lead);
  if (at == std::string_view::npos) refuse_header(file);
  header.remove_prefix(at + lead.size());
  return header.substr(0, header.find(end));
}

std::vector<int64_t> shape_in(const InputFile& file, std::string_view text) {
  std::vector<int64_t> shape;
  for (size_t at = 0; (at = text.find_first_not_of(", ", at)) != std::string_view::npos;) {
    const auto [stop, error] = std::from_chars(&text[at], text.end(), shape.emplace_back());
    if (error != std::errc() || shape.back() < 0) refuse_header(file);
    at = stop - text.data();
  }
  return shape;
}

}  // namespace

bool starts_like_npy(const InputFile& file) {
  return file.head().starts_with(kSignature);
}

StoredTensor npy_array(const InputFile& file) {
  if (!starts_like_npy(file)) refuse(file, "this is not a .npy file, as np.save writes them.");
  constexpr size_t kLengthAt = kSignature.size() + 2;  // after the version
  uint32_t length = 0;
  if (file.head().size() < kLengthAt + sizeof length) refuse_header(file);
  const size_t length_bytes = file.head()[kSignature.size()] == 1 ? 2 : 4;
  std::memcpy(&length, &file.head()[kLengthAt], length_bytes);
  const auto offset = static_cast<int64_t>(kLengthAt + length_bytes + length);
  if (length > kLongestNpyHeader || offset > file.size()) refuse_header(file);
  std::string header(length, ' ');
  file.read(offset - length, std::as_writable_bytes(std::span(header)));

  const std::string_view descr = value_in(file, header, "'descr': ", ',');
  const auto* type = std::ranges::find_if(
      kTypes, [&](const auto& known) { return descr == fmt::format("'{}'", known.first); });
  if (type == kTypes.end()) {
    refuse(file, fmt::format("its dtype is {}, but only little-endian numbers are read. Save one "
                             "array of them, with rows of one length.",
                             printable(shortened(descr))));
  }
  StoredTensor array{"array", std::string(name_of(type->second)),
                     shape_in(file, value_in(file, header, "'shape': (", ')')), offset,
                     size_of(type->second)};
  if (value_in(file, header, "'fortran_order': ", ',') != "False") {
    refuse(file, "its array is in Fortran order. Save np.ascontiguousarray of it.");
  }
  for (const int64_t size : array.shape) {
    if (__builtin_mul_overflow(array.bytes, size, &array.bytes)) refuse_header(file);
  }
  if (array.bytes != file.size() - offset) {
    refuse(file,
           fmt::format("the file is {}: it has {} of data, and {} calls for {}. Save it again.",
                       array.bytes > file.size() - offset ? "cut off" : "more than one array",
                       counted(file.size() - offset, "byte"), array.describe(), array.bytes));
  }
  return array;
}

}  // namespace sortie
