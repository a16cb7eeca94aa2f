"""Tensors within tuples, lists, dicts and dataclasses."""

import dataclasses
import functools
import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

# All of a value but its tensors, in types that can be hashed, and sent without pickling a class.
Skeleton = tuple[Any, ...]
TENSOR: Skeleton = ("tensor",)

_CONSTANTS = (type(None), bool, int, float, str, torch.Size, torch.dtype)
_BLOCK_BYTES = 4096
_SMALL_BYTES = 1 << 18


def take_apart(value: Any) -> tuple[Skeleton, list[Tensor]]:
    tensors: list[Tensor] = []
    return _skeleton_of(value, tensors), tensors


def _skeleton_of(value: Any, tensors: list[Tensor]) -> Skeleton:
    if isinstance(value, Tensor):
        tensors.append(value)
        return TENSOR
    kind = type(value)
    if kind in _CONSTANTS:
        return ("constant", kind.__name__, value)  # with its type, as 1 == 1.0 == True
    if kind in (tuple, list):
        return (kind.__name__, tuple(_skeleton_of(part, tensors) for part in value))
    fields = _fields_of(value)
    if fields is None:
        raise TypeError(
            f"a {kind.__qualname__} cannot pass between stages. Return tensors, numbers, strings "
            "and None, alone or in tuples, lists, dicts and dataclasses."
        )
    parts = tuple((name, _skeleton_of(part, tensors)) for name, part in fields.items())
    return ("dict", parts) if kind is dict else ("class", parts, kind.__module__, kind.__qualname__)


def put_together(skeleton: Skeleton, tensors: Iterator[Tensor]) -> Any:
    kind = skeleton[0]
    if kind == "tensor":
        return next(tensors)
    if kind == "constant":
        return skeleton[2]
    if kind in ("tuple", "list"):
        parts = [put_together(part, tensors) for part in skeleton[1]]
        return tuple(parts) if kind == "tuple" else parts
    fields = {name: put_together(part, tensors) for name, part in skeleton[1]}
    return fields if kind == "dict" else _container_class(*skeleton[2:])(**fields)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those of a batch, which may hold anything beside them."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
    elif hasattr(type(value), "__dataclass_fields__"):
        yield from tensors_in(attributes_of(value))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_leaves(function, part) for part in value)
    if type(value) is dict:
        return {name: map_leaves(function, part) for name, part in value.items()}
    return function(value)


def on_cpu(value: Any) -> Any:
    """A copy, which later steps leave alone."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: on_cpu(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(on_cpu, value))
    # A NumPy number, as from a learning rate's schedule, would not load without pickle.
    return float(value) if isinstance(value, float) else value


def bytes_in(value: Any) -> int:
    return sum(one.numel() * one.element_size() for one in tensors_in(value))


def attributes_of(value: Any) -> dict[str, Any]:
    slots = (
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member) and hasattr(value, name)
    )
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def digest(tensor: Tensor, quick: bool = False) -> str:
    """A quick one reads a large tensor at the speed of memory, on its own device.

    The sums of its blocks show any changed number, and a sample shows another order within blocks.
    """
    data = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
    if data.stride() != (1,):
        data = data.new_empty(len(data)).copy_(data)
    data = data.view(torch.uint8)
    if quick and len(data) > _SMALL_BYTES:
        whole = len(data) - len(data) % _BLOCK_BYTES
        blocks = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
        words = blocks.view(torch.int64)
        sums = words.view(-1, _BLOCK_BYTES // 8).sum(1)
        data = torch.cat([torch.cat([sums, words[::509]]).view(torch.uint8), data[whole:]])
    return f"{list(tensor.shape)} {zlib.crc32(data.cpu().numpy().data):08x}"


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


@functools.cache
def _container_class(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type) and (
        issubclass(found, tuple | dict) or dataclasses.is_dataclass(found)
    ):
        return found
    raise TypeError(
        f"the stage before sent a {module}.{name}, which this rank cannot find. Define the class "
        "at the top of a module, or return a tuple."
    )
