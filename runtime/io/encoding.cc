#include "runtime/io/encoding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/conversions.h"

namespace sortie {
namespace {

static_assert(std::endian::native == std::endian::little, "files are read in the host's order");

struct Facts {
  std::string_view name;
  int64_t size;
  std::optional<DType> twin;
};

// In the order of Encoding. BOOL has no twin, as a file may hold any nonzero byte for true.
constexpr std::array<Facts, 12> kEncodings{{
    {"BOOL", 1, {}},
    {"U8", 1, DType::kU8},
    {"I8", 1, {}},
    {"U16", 2, {}},
    {"I16", 2, {}},
    {"U32", 4, {}},
    {"I32", 4, DType::kI32},
    {"I64", 8, DType::kI64},
    {"F16", 2, DType::kF16},
    {"BF16", 2, DType::kBF16},
    {"F32", 4, DType::kF32},
    {"F64", 8, DType::kF64},
}};

const Facts& facts(Encoding encoding) {
  return kEncodings[static_cast<size_t>(encoding)];
}

template <typename Short>
bool narrow_each(const std::byte* in, std::span<uint16_t> out) {
  bool in_range = true;
  for (size_t i = 0; i < out.size(); ++i) {
    float value = 0;
    std::memcpy(&value, in + i * sizeof value, sizeof value);
    out[i] = Short::nearest(value).bits;
    if (out[i] % Short::kSign == Short::kInfinity && !std::isinf(value)) in_range = false;
  }
  return in_range;
}

template <typename From, typename To>
void convert_each(const std::byte* in, int64_t count, std::byte* out) {
  for (int64_t i = 0; i < count; ++i) {
    From stored;
    std::memcpy(&stored, in + i * sizeof(From), sizeof(From));
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): I8 is a number, and keeps its sign.
    const auto value = static_cast<To>(number_in(stored));
    std::memcpy(out + i * sizeof(To), &value, sizeof(To));
  }
}

template <typename To>
void convert_integers(Encoding from, const std::byte* in, int64_t count, std::byte* out) {
  switch (from) {
    case Encoding::kBool:
      return convert_each<Bool, To>(in, count, out);
    case Encoding::kU8:
      return convert_each<uint8_t, To>(in, count, out);
    case Encoding::kI8:
      return convert_each<int8_t, To>(in, count, out);
    case Encoding::kU16:
      return convert_each<uint16_t, To>(in, count, out);
    case Encoding::kI16:
      return convert_each<int16_t, To>(in, count, out);
    case Encoding::kU32:
      return convert_each<uint32_t, To>(in, count, out);
    case Encoding::kI32:
      return convert_each<int32_t, To>(in, count, out);
    default:
      throw std::logic_error("this encoding does not widen to an integer");
  }
}

template <typename To>
void convert_floats(Encoding from, const std::byte* in, int64_t count, std::byte* out) {
  switch (from) {
    case Encoding::kF16:
      return convert_each<Float16, To>(in, count, out);
    case Encoding::kBF16:
      return convert_each<BFloat16, To>(in, count, out);
    case Encoding::kF32:
      return convert_each<float, To>(in, count, out);
    case Encoding::kF64:
      return convert_each<double, To>(in, count, out);
    default:
      throw std::logic_error("this encoding does not widen to a float");
  }
}

}  // namespace

std::optional<Encoding> encoding_named(std::string_view name) {
  const auto* found = std::ranges::find(kEncodings, name, &Facts::name);
  if (found == kEncodings.end()) return std::nullopt;
  return static_cast<Encoding>(found - kEncodings.begin());
}

std::string_view name_of(Encoding encoding) {
  return facts(encoding).name;
}

int64_t size_of(Encoding encoding) {
  return facts(encoding).size;
}

bool is_floating(Encoding encoding) {
  return encoding >= Encoding::kF16;
}

bool widens(Encoding from, DType to) {
  if (is_copy(from, to)) return true;
  if (to == DType::kBool) return from == Encoding::kBool;
  const bool same_kind = is_floating(from) ? to == DType::kF32 || to == DType::kF64
                                           : to == DType::kI32 || to == DType::kI64;
  return same_kind && size_of(from) < static_cast<int64_t>(size_of(to));
}

bool is_copy(Encoding from, DType to) {
  return facts(from).twin == to;
}

void convert(Encoding from, const std::byte* in, int64_t count, DType to, std::byte* out) {
  if (is_copy(from, to)) {
    std::copy_n(in, count * size_of(from), out);
    return;
  }
  switch (to) {
    case DType::kBool:
      return convert_each<Bool, uint8_t>(in, count, out);
    case DType::kI32:
      return convert_integers<int32_t>(from, in, count, out);
    case DType::kI64:
      return convert_integers<int64_t>(from, in, count, out);
    case DType::kF32:
      return convert_floats<float>(from, in, count, out);
    case DType::kF64:
      return convert_floats<double>(from, in, count, out);
    default:
      throw std::logic_error("nothing widens to this dtype");
  }
}

bool narrow(const std::byte* in, DType to, std::span<uint16_t> out) {
  return to == DType::kF16 ? narrow_each<Float16>(in, out) : narrow_each<BFloat16>(in, out);
}

}  // namespace sortie
