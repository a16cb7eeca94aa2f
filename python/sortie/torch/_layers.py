"""The user's layers: building a rank's own, and calling them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from sortie._errors import InputError
from sortie.torch._randomness import borrowed_generators, seed_generators
from sortie.torch._trees import attributes_of

Recipe: TypeAlias = nn.Module | Callable[..., Any]
Recipes: TypeAlias = Iterable[Recipe] | Mapping[str, Recipe] | nn.ModuleDict

ANY_KEYWORD = "**"


class Callee:
    """A layer or the loss, with what its signature says about how to call it."""

    def __init__(self, name: str, function: Callable[..., Any], given: int = 1) -> None:
        """`given` is how many arguments it always gets by position."""
        self.name, self.function = name, function
        parameters = _parameters_of(function)
        kinds = {one.kind for one in parameters}
        self._variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        self._positional = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        self._given = self._positional[:given]
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        self.keywords = {one.name for one in parameters if one.kind in named} - {*self._given}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            self.keywords.add(ANY_KEYWORD)

    def takes(self, keyword: str) -> bool:
        return keyword in self.keywords or (
            ANY_KEYWORD in self.keywords and keyword not in self._given
        )

    def apply(self, value: Any, keywords: Mapping[str, Any]) -> Any:
        """A tuple is spread over the parameters, unless only one is open to take it."""
        if isinstance(value, tuple | list):
            room = sum(name not in keywords for name in self._positional)
            if self._variadic or (room > 1 and len(value) <= room) or _is_single(value):
                return self.function(*value, **keywords)
        return self.function(value, **keywords)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def name_layers(layers: Recipes) -> dict[str, Recipe]:
    named: dict[str, Any]
    if isinstance(layers, nn.Sequential) and type(layers).forward is not nn.Sequential.forward:
        raise InputError(
            f"layers is a {type(layers).__qualname__}, whose own forward() the Pipeline would not "
            "call. Give a list of parts that do all of its work."
        )
    if isinstance(layers, nn.Sequential | nn.ModuleList):
        named = dict(layers._modules)  # named_children() would drop a layer that is used twice
    elif isinstance(layers, Mapping | nn.ModuleDict):
        named = {str(name): layer for name, layer in layers.items()}
    elif isinstance(layers, Iterable):
        named = {str(index): layer for index, layer in enumerate(layers)}
    else:
        raise InputError(
            f"layers is a {type(layers).__qualname__}. Give the model's parts in the order in "
            "which they run, as a list, a dict or an nn.Sequential."
        )
    for name, layer in named.items():
        if not callable(layer):
            raise InputError(
                f'layer "{name}" is a {type(layer).__qualname__}. Give an nn.Module, or a function '
                "without arguments that builds one."
            )
    return named


def is_factory(recipe: Recipe) -> bool:
    if isinstance(recipe, nn.Module | type):
        return isinstance(recipe, type)
    try:
        inspect.signature(recipe).bind()
    except (TypeError, ValueError):
        return False
    return True


def build(name: str, recipe: Recipe, seed: int, device: torch.device) -> nn.Module:
    """A factory has a seed of its own, so its weights do not depend on what else a rank builds."""
    if not is_factory(recipe):
        return (recipe if isinstance(recipe, nn.Module) else _Function(recipe)).to(device)
    with borrowed_generators():
        seed_generators(seed)
        module = recipe()
    if not isinstance(module, nn.Module):
        raise InputError(
            f'the factory of layer "{name}" returned a {type(module).__qualname__}, which is no '
            "nn.Module."
        )
    return module.to(device)


def batch_norms_in(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    return {
        name: module
        for prefix, layer in layers.items()
        for name, module in layer.named_modules(prefix=prefix)
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
    }


def existing_parameters(recipes: Iterable[Recipe]) -> dict[nn.Parameter, int]:
    """Numbers those that every rank has before it builds anything, alike on all of them."""
    seen: dict[int, object] = {}
    reached = (one for recipe in recipes for one in reachable(recipe, 5, seen))
    held = (one.parameters() if isinstance(one, nn.Module) else [one] for one in reached)
    found = dict.fromkeys(one for part in held for one in part if isinstance(one, nn.Parameter))
    return {parameter: number for number, parameter in enumerate(found)}


def reachable(
    value: Any, depth: int, seen: dict[int, object], attributes: bool = False
) -> Iterator[Any]:
    """The tensors and modules that a function, a container or, with `attributes`, an object has."""
    if id(value) in seen or isinstance(value, int | float | str | type | type(inspect)):
        return
    seen[id(value)] = value
    if isinstance(value, torch.Tensor | nn.Module):
        yield value
    elif depth > 0:
        for part in (*_captured_by(value), *(attributes_of(value).values() if attributes else ())):
            yield from reachable(part, depth - 1, seen, attributes)


def _captured_by(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list | dict):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        owner = value.__self__
        return [owner, *getattr(owner, "__dict__", {}).values(), value.__func__]
    if not inspect.isfunction(value):
        return []
    captured = [value.__globals__.get(name) for name in value.__code__.co_names]
    for cell in value.__closure__ or ():
        try:
            captured.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return [*captured, value.__defaults__, value.__kwdefaults__]


def _is_single(value: tuple[Any, ...] | list[Any]) -> bool:
    return type(value) is tuple and len(value) == 1


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if isinstance(function, nn.Module):
        function = getattr(function, "_orig_mod", function).forward  # within torch.compile
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # built in
        return []
