#include "python/operators.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "base/types.h"
#include "python/tensors.h"
#include "runtime/exec/own_op.h"
#include "sortie/errors.h"

namespace sortie::python {
namespace {

using PlainType = std::pair<std::string, std::vector<int64_t>>;  // ("F32", [-1, 6])

constexpr const char* kRemedy =
    "Make it an object with state_dict() and load_state_dict(state). Or, if it keeps nothing that "
    "changes its results, use sortie.Operator(function, stateless=True).";

// One operator of a Tasks. It owns no Python object, so it can be copied without the GIL.
class Bridge {
 public:
  Bridge(nb::handle tasks, std::string name, const HostBlocks& blocks)
      : tasks_(tasks), name_(std::move(name)), blocks_(&blocks) {}

  std::vector<TensorType> shapes(std::span<const TensorType> inputs,
                                 const Attributes& attributes) const {
    std::vector<PlainType> given;
    for (const TensorType& type : inputs) {
      given.emplace_back(name_of(type.dtype), std::vector(type.shape.begin(), type.shape.end()));
    }
    std::vector<TensorType> outputs;
    in_python<InputError>([&] {
      const nb::object types = tasks_.attr("shapes")(name_, given, attributes.entries());
      for (const auto& [dtype, shape] : nb::cast<std::vector<PlainType>>(types)) {
        outputs.push_back({dtype_named(dtype).value(), shape_from(shape)});
      }
    });
    return outputs;
  }

  void kernel(KernelCall& call) const {
    in_python<RunError>([&] {
      const nb::object ending =
          tasks_.attr("forward")(name_, views(call.inputs, false), views(call.outputs, true),
                                 call.attributes.entries(), call.step, call.first_row, call.rows);
      std::tie(call.rows, call.end_of_stream) = nb::cast<std::pair<int64_t, bool>>(ending);
    });
  }

  void gradient(const GradientCall& call) const {
    in_python<RunError>([&] {
      tasks_.attr("backward")(name_, views(call.inputs, false), views(call.outputs, false),
                              views(call.output_gradients, false),
                              views(call.input_gradients, true), call.attributes.entries());
    });
  }

  OpState take_state() const {
    OpState state;
    in_python<RunError>([&] {
      const nb::object kept = tasks_.attr("save_state")(name_);
      if (nb::isinstance<nb::bytes>(kept)) {
        const auto bytes = nb::cast<nb::bytes>(kept);
        state = {OpState::Kind::kSaved, std::string(bytes.c_str(), bytes.size())};
      } else if (!kept.is_none()) {
        state = {OpState::Kind::kUnsaved, nb::cast<std::string>(kept)};
      }
    });
    return state;
  }

  void give_state(std::string_view saved) const {
    in_python<RunError>(
        [&] { tasks_.attr("load_state")(name_, nb::bytes(saved.data(), saved.size())); });
  }

 private:
  // Python keeps the exception, and C++ carries one line about it to all ranks.
  template <typename Error, typename Work>
  void in_python(Work work) const {
    const nb::gil_scoped_acquire locked;
    try {
      work();
    } catch (const nb::python_error& error) {
      throw Error(nb::cast<std::string>(tasks_.attr("note_failure")(error.value())));
    }
  }

  nb::list views(std::span<const Tensor> tensors, bool writable) const {
    nb::list list;
    for (const Tensor& tensor : tensors) {
      // No view of an empty tensor can read memory.
      const nb::object owner = tensor.bytes() > 0 ? blocks_->owner_of(tensor.data) : nb::none();
      list.append(to_numpy(tensor, owner, writable));
    }
    return list;
  }

  nb::handle tasks_;
  std::string name_;
  const HostBlocks* blocks_;
};

}  // namespace

Operators operators_of(nb::handle tasks, const HostBlocks& blocks) {
  Operators operators;
  for (const nb::handle outline : tasks.attr("outlines")()) {
    const auto [name, has_gradient, changes_rows, stateless, has_hooks] =
        nb::cast<std::tuple<std::string, bool, bool, bool, bool>>(outline);
    const Bridge bridge(tasks, name, blocks);
    Operator& added = operators.emplace_back(Operator{
        .name = name,
        .shapes = [bridge](std::span<const TensorType> inputs,
                           const Attributes& given) { return bridge.shapes(inputs, given); },
        .kernel = ForeignKernel{.run = std::bind_front(&Bridge::kernel, bridge),
                                .take_state = std::bind_front(&Bridge::take_state, bridge),
                                .give_state = std::bind_front(&Bridge::give_state, bridge),
                                .has_hooks = has_hooks,
                                .remedy = kRemedy},
        .changes_rows = changes_rows,
        .stateless = stateless});
    if (has_gradient)
      added.gradient = [bridge](const GradientCall& call) { bridge.gradient(call); };
  }
  return operators;
}

}  // namespace sortie::python
