#include "runtime/io/encoding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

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

float from_half(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16U;
  const uint32_t magnitude = half & 0x7fffU;
  if (magnitude < 0x400U) {
    const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
    return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(subnormal));
  }
  const uint32_t rebias = magnitude < 0x7c00U ? 127 - 15 : 255 - 31;
  return std::bit_cast<float>(sign | ((magnitude << 13U) + (rebias << 23U)));
}

float from_brain_half(uint16_t half) {
  return std::bit_cast<float>(uint32_t{half} << 16U);
}

constexpr uint32_t kInfinity = 0x7f800000U;

// Drops the low bits. Rounding up may carry into the exponent, as it should.
uint32_t round_off(uint32_t bits, uint32_t dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1U)) >> dropped;
}

// These two take the bits of a float without its sign.
uint32_t to_half(uint32_t magnitude) {
  if (magnitude > kInfinity) return 0x7e00U;
  if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    return std::min(round_off(magnitude - ((127U - 15U) << 23U), 13), 0x7c00U);
  }
  // Floats just above one half lie as far apart as subnormal halves, so the addition rounds.
  return std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
         std::bit_cast<uint32_t>(0.5F);
}

uint32_t to_brain_half(uint32_t magnitude) {
  return magnitude > kInfinity ? 0x7fc0U : round_off(magnitude, 16);
}

template <uint32_t (*kEncode)(uint32_t)>
bool narrow_each(const std::byte* in, std::span<uint16_t> out) {
  bool in_range = true;
  for (size_t i = 0; i < out.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, in + i * sizeof bits, sizeof bits);
    const uint32_t magnitude = bits & 0x7fffffffU;
    const uint32_t narrowed = kEncode(magnitude);
    if (narrowed == kEncode(kInfinity) && magnitude != kInfinity) in_range = false;
    out[i] = static_cast<uint16_t>((bits >> 16U & 0x8000U) | narrowed);
  }
  return in_range;
}

template <typename From, typename To, typename Decode>
void convert_each(const std::byte* in, int64_t count, std::byte* out, Decode decode) {
  for (int64_t i = 0; i < count; ++i) {
    From stored;
    std::memcpy(&stored, in + i * sizeof(From), sizeof(From));
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): I8 is a number, and keeps its sign.
    const auto value = static_cast<To>(decode(stored));
    std::memcpy(out + i * sizeof(To), &value, sizeof(To));
  }
}

constexpr auto kAsItIs = [](auto value) { return value; };
constexpr auto kTruth = [](uint8_t value) { return value != 0; };

template <typename To>
void convert_integers(Encoding from, const std::byte* in, int64_t count, std::byte* out) {
  switch (from) {
    case Encoding::kBool:
      return convert_each<uint8_t, To>(in, count, out, kTruth);
    case Encoding::kU8:
      return convert_each<uint8_t, To>(in, count, out, kAsItIs);
    case Encoding::kI8:
      return convert_each<int8_t, To>(in, count, out, kAsItIs);
    case Encoding::kU16:
      return convert_each<uint16_t, To>(in, count, out, kAsItIs);
    case Encoding::kI16:
      return convert_each<int16_t, To>(in, count, out, kAsItIs);
    case Encoding::kU32:
      return convert_each<uint32_t, To>(in, count, out, kAsItIs);
    case Encoding::kI32:
      return convert_each<int32_t, To>(in, count, out, kAsItIs);
    default:
      throw std::logic_error("this encoding does not widen to an integer");
  }
}

template <typename To>
void convert_floats(Encoding from, const std::byte* in, int64_t count, std::byte* out) {
  switch (from) {
    case Encoding::kF16:
      return convert_each<uint16_t, To>(in, count, out, from_half);
    case Encoding::kBF16:
      return convert_each<uint16_t, To>(in, count, out, from_brain_half);
    case Encoding::kF32:
      return convert_each<float, To>(in, count, out, kAsItIs);
    case Encoding::kF64:
      return convert_each<double, To>(in, count, out, kAsItIs);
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
      return convert_each<uint8_t, uint8_t>(in, count, out, kTruth);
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
  return to == DType::kF16 ? narrow_each<to_half>(in, out) : narrow_each<to_brain_half>(in, out);
}

}  // namespace sortie
