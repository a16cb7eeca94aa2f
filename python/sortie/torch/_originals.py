"""The script's own modules. A rank trains only those of its stage, so the others go stale."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sortie._errors import InputError
from sortie.torch._checkpoints import NOT_REPLAYABLE
from sortie.torch._layers import Recipe
from sortie.torch._state import State, some_of
from sortie.torch._trees import tensors_in
from sortie.torch._world import World

_READERS = {"item", "tolist", "numpy", "__array__", "__float__", "__reduce_ex__", "__setitem__"}
# Their results are as stale as the parameter. Module.to() is made of them.
_CARRIERS = {"data", "__getitem__", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"}


class _Stale(nn.Parameter):
    """What a parameter is while it lacks its values. It may be moved and written, but not read."""

    problem = (
        "another rank trains it, so it is stale here. Call pipe.update_model(model) on every rank "
        "before you save or run the model."
    )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        first = next(tensors_in((args, kwargs)))
        assigns = name in ("copy_", "__set__") and isinstance(args[-1], Tensor)
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if name in ("grad", "_grad") or name.endswith("_like") or name.startswith("new_"):
                return result
            if isinstance(first, _Stale):
                if assigns and not isinstance(args[-1], _Stale):
                    first.overwritten()
                if assigns or result is first or name == "__setitem__":
                    return result
                if name in _CARRIERS:
                    alias = Tensor._make_subclass(type(first), result)
                    alias._whole = first if name == "data" else None
                    return alias
            elif name in _CARRIERS and not assigns:  # it has only lent its type
                return result
        if assigns or name in _READERS or next(tensors_in(result), None) is not None:
            raise InputError(f"the script uses a parameter's values, but {cls.problem}")
        return result

    def overwritten(self) -> None:
        for one in (self, getattr(self, "_whole", None)):
            if type(one) is _Stale:
                one.__class__ = nn.Parameter

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            other = nn.Parameter(copy.deepcopy(self.data), self.requires_grad)
        other.__class__ = type(self)
        return other

    def __reduce_ex__(self, protocol: object) -> Any:
        raise InputError(f"the script saves a parameter, but {self.problem}")


class _Untrained(_Stale):
    """While a resumed script replays, no rank has the values."""

    problem = NOT_REPLAYABLE


class Originals:
    """Keeps a script from saving or running what this rank has not trained."""

    def __init__(
        self, world: World, recipes: Mapping[str, Recipe], layers: Mapping[str, nn.Module]
    ) -> None:
        self._world, self._layers = world, layers
        self._modules = {name: one for name, one in recipes.items() if isinstance(one, nn.Module)}
        self._own = _parameters_in(layers.values())
        self._others = _parameters_in(self._modules.values()) - self._own

    def distrust_others(self) -> None:
        _mark(self._others, _Stale)

    def distrust_all(self) -> None:
        _mark(self._own | self._others, _Untrained)

    def trust_own(self) -> None:
        _mark(self._own, nn.Parameter)

    def update(self, model: nn.Module, state: State) -> None:
        """A layer that a factory built is found by its names in the model."""
        targets = model.state_dict(keep_vars=True)
        given = [one.state_dict(keep_vars=True).values() for one in self._modules.values()]
        covered = {id(value) for values in given for value in values}
        shapes = {
            key: list(value.shape)
            for name, layer in self._layers.items()
            if name not in self._modules
            for key, value in layer.named_parameters(prefix=name, remove_duplicate=False)
        }
        built = {key: shape for of in self._world.all_gather(shapes) for key, shape in of.items()}
        self._world.agree(_misfit(model, targets, covered, built))
        for name, part in state.layers(range(self._world.size)):
            if name not in self._modules:
                model.load_state_dict({k: v for k, v in part.items() if k in targets}, strict=False)
            elif name not in self._layers:
                values = {key.removeprefix(f"{name}."): value for key, value in part.items()}
                self._modules[name].load_state_dict(values)


def _misfit(
    model: nn.Module, targets: Mapping[str, Any], covered: set[int], built: Mapping[str, list[int]]
) -> str | None:
    found = {
        key for key, shape in built.items() if key in targets and list(targets[key].shape) == shape
    }
    covered = covered | {id(targets[key]) for key in found}
    names = [name for name, _ in model.named_parameters()]
    left = [name for name, parameter in model.named_parameters() if id(parameter) not in covered]
    if not left or (len(found) == len(built) and len(left) < len(names)):
        return None
    return (
        f"the model has {some_of(left)}, which update_model() finds in no layer. Give it the model "
        "whose modules are the layers, or whose names are those of pipe.state_dict()."
    )


def _parameters_in(layers: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {parameter for layer in layers for parameter in layer.parameters()}


def _mark(parameters: Iterable[nn.Parameter], kind: type[nn.Parameter]) -> None:
    for one in parameters:
        if type(one) is not kind and (
            isinstance(one, _Stale) or (type(one) is nn.Parameter and one.requires_grad)
        ):
            one.__class__ = kind
