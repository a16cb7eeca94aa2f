// Tensors between the languages, through DLPack and without a copy. All of this needs the GIL.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "python/areas.h"
#include "sortie/tensor.h"

namespace sortie::python {

nb::dlpack::dtype dlpack_dtype(DType dtype);
std::optional<DType> dtype_from(nb::dlpack::dtype dtype);  // absent if Sortie has no such type

// What any library's from_dlpack takes. It, and all that is made from it, keeps `owner` alive.
// `gpu` is the index of the CUDA device, for a tensor that is on one.
nb::object to_dlpack(const Tensor& tensor, nb::handle owner, std::optional<int> gpu = {});

// The same for NumPy, of host memory. NumPy has no BF16, which it gets as uint16.
nb::object to_numpy(const Tensor& tensor, nb::handle owner, bool writable);

}  // namespace sortie::python
