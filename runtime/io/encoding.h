// How files store numbers, and their conversion to the runtime's dtypes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "sortie/tensor.h"

namespace sortie {

// All are little-endian.
enum class Encoding { kBool, kU8, kI8, kU16, kI16, kU32, kI32, kI64, kF16, kBF16, kF32, kF64 };

// Names are those of safetensors: "U16".
std::optional<Encoding> encoding_named(std::string_view name);
std::string_view name_of(Encoding encoding);
int64_t size_of(Encoding encoding);
bool is_floating(Encoding encoding);

// Whether every value stays the same number, and integers stay integers.
bool widens(Encoding from, DType to);
// Whether convert() would only copy the bytes.
bool is_copy(Encoding from, DType to);

// For pairs that widen, and for F64 to F32. Neither side need be aligned.
void convert(Encoding from, const std::byte* in, int64_t count, DType to, std::byte* out);

// F32 to F16 or BF16, to the nearest and ties to even. False if a finite value became infinite.
bool narrow(const std::byte* in, DType to, std::span<uint16_t> out);

}  // namespace sortie
