// NumPy arrays to and from other libraries and safetensors files. BF16 is uint16 here.
#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <filesystem>

#include "base/text.h"
#include "python/tensors.h"
#include "runtime/io/safetensors.h"
#include "sortie/errors.h"

namespace sortie::python {
namespace {

using HostArray = nb::ndarray<nb::ro, nb::device::cpu>;
using DenseArray = nb::ndarray<nb::ro, nb::device::cpu, nb::c_contig>;

template <typename Held>
nb::capsule capsule_of(std::unique_ptr<Held> held) {
  return {held.release(), [](void* start) noexcept { delete static_cast<Held*>(start); }};
}

Tensor tensor_of_numpy(const DenseArray& array) {
  const bool is_bits = array.dtype() == nb::dtype<uint16_t>();
  const std::optional<DType> dtype = is_bits ? DType::kBF16 : dtype_from(array.dtype());
  if (!dtype) throw InputError("Sortie has no such dtype.");
  Tensor tensor{const_cast<void*>(array.data()), *dtype};
  for (size_t axis = 0; axis < array.ndim(); ++axis) {
    tensor.shape.push_back(static_cast<int64_t>(array.shape(axis)));
  }
  return tensor;
}

nb::object export_array(nb::handle array) {
  return to_dlpack(tensor_of_numpy(nb::cast<DenseArray>(array, /*convert=*/false)), array);
}

std::pair<nb::object, bool> import_array(const HostArray& array) {
  const bool is_bf16 = array.dtype() == dlpack_dtype(DType::kBF16);
  const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const nb::ndarray<nb::numpy, nb::ro> view(
      array.data(), shape.size(), shape.data(), capsule_of(std::make_unique<HostArray>(array)),
      array.stride_ptr(), is_bf16 ? nb::dtype<uint16_t>() : array.dtype());
  return {nb::cast(view, nb::rv_policy::reference), is_bf16};
}

void write_arrays(const std::filesystem::path& path,
                  const std::vector<std::pair<std::string, DenseArray>>& arrays) {
  std::vector<SafetensorsWriter::Entry> entries;
  std::vector<Tensor> tensors;
  for (const auto& [name, array] : arrays) {
    const Tensor& tensor = tensors.emplace_back(tensor_of_numpy(array));
    entries.push_back({name, {tensor.dtype, tensor.shape}});
  }
  const nb::gil_scoped_release unlocked;
  SafetensorsWriter writer(path, entries);
  for (int i = 0; i < std::ssize(tensors); ++i) writer.write(i, 0, tensors[i].values<std::byte>());
  writer.publish();
}

nb::object read_array(const SafetensorsReader& reader, const std::string& name) {
  const StoredTensor& stored = reader.at(name);
  const std::optional<TensorType> type = stored.type();
  if (!type) {
    throw InputError(fmt::format("tensor {} is {}, which Sortie does not read.", quote(name),
                                 stored.describe()));
  }
  // With a byte to spare, as NumPy wants an address for an empty array too.
  auto bytes = std::make_unique<std::vector<std::byte>>(stored.bytes + 1);
  const Tensor tensor{bytes->data(), type->dtype, type->shape};
  {
    const nb::gil_scoped_release unlocked;
    reader.read(stored, 0, tensor.values<std::byte>());
  }
  return to_numpy(tensor, capsule_of(std::move(bytes)), /*writable=*/true);
}

}  // namespace

void bind_arrays(nb::module_& module) {
  module.def("export_array", export_array);
  module.def("import_array", import_array, nb::arg().noconvert());
  module.def("write_arrays", write_arrays);
  nb::class_<SafetensorsReader>(module, "ArrayFile")
      .def("__init__",
           [](SafetensorsReader* reader, const std::filesystem::path& path) {
             new (reader) SafetensorsReader(path.string());
           })
      .def("names", &SafetensorsReader::names)
      .def("read", read_array);
}

}  // namespace sortie::python
