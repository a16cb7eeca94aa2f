#include "python/tensors.h"

#include <algorithm>
#include <array>

namespace sortie::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct DTypeCode {
  DType dtype;
  Code code;
};

constexpr auto kCodes = std::to_array<DTypeCode>({{DType::kF32, Code::Float},
                                                  {DType::kI64, Code::Int},
                                                  {DType::kBool, Code::Bool},
                                                  {DType::kI32, Code::Int},
                                                  {DType::kU8, Code::UInt},
                                                  {DType::kF64, Code::Float},
                                                  {DType::kF16, Code::Float},
                                                  {DType::kBF16, Code::Bfloat}});

template <typename... Traits>
nb::object view_of(const Tensor& tensor, nb::dlpack::dtype dtype, nb::handle owner,
                   std::optional<int> gpu) {
  std::array<size_t, Shape::kMaxRank> shape{};
  std::ranges::copy(tensor.shape, shape.begin());
  const nb::ndarray<Traits...> view(tensor.data, tensor.shape.rank(), shape.data(), owner, nullptr,
                                    dtype, gpu ? nb::device::cuda::value : nb::device::cpu::value,
                                    gpu.value_or(0));
  return nb::cast(view, nb::rv_policy::reference);
}

}  // namespace

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  const Code code = std::ranges::find(kCodes, dtype, &DTypeCode::dtype)->code;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(size_of(dtype) * 8), 1};
}

std::optional<DType> dtype_from(nb::dlpack::dtype dtype) {
  for (const DTypeCode& known : kCodes) {
    if (dlpack_dtype(known.dtype) == dtype) return known.dtype;
  }
  return std::nullopt;
}

nb::object to_dlpack(const Tensor& tensor, nb::handle owner, std::optional<int> gpu) {
  return view_of<nb::array_api>(tensor, dlpack_dtype(tensor.dtype), owner, gpu);
}

nb::object to_numpy(const Tensor& tensor, nb::handle owner, bool writable) {
  const nb::dlpack::dtype dtype =
      tensor.dtype == DType::kBF16 ? nb::dtype<uint16_t>() : dlpack_dtype(tensor.dtype);
  return writable ? view_of<nb::numpy>(tensor, dtype, owner, {})
                  : view_of<nb::numpy, nb::ro>(tensor, dtype, owner, {});
}

}  // namespace sortie::python
