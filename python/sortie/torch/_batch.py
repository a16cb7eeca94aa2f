"""A global batch, and this replica's micro-batches of it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sortie._errors import InputError
from sortie.torch._layers import Callee
from sortie.torch._links import Layout, aligned
from sortie.torch._placement import Placement
from sortie.torch._trees import digest, tensors_in

# Strides and padding round, so an output may grow a little faster than the input.
_SLACK = 1.25


class Batch:
    """Cuts only what this rank's layers ask for."""

    def __init__(
        self,
        inputs: Any,
        target: Any,
        keywords: dict[str, Any],
        placement: Placement,
        device: torch.device,
    ) -> None:
        self._inputs, self._target, self.keywords = inputs, target, keywords
        self._placement, self._device = placement, device
        self._cut_keywords: dict[str, Sequence[Any]] = {}
        self._copies = False
        self.has_target = target is not None
        self.shape = None if inputs is None else _shape_of("inputs", inputs)
        self.rows = None if self.shape is None else self.shape[0]
        if self.rows is None and 0 in placement.own_chunks:
            raise InputError("inputs is None, but this rank has the first layer.")
        if self.rows is None and self.has_target:
            self.rows = _shape_of("target", target)[0]
        if self.rows is None and next(tensors_in(keywords), None) is not None:
            raise InputError("keyword inputs need inputs or a target, which tell the batch's rows.")
        if self.has_target and not any(self._has_rows(tensor) for tensor in tensors_in(target)):
            raise InputError(
                f"inputs has {self.rows} rows, but the target's shape is "
                f"{list(_shape_of('target', target))}. The first axis of both is the batch."
            )
        self.sizes = None  # of the micro-batches
        if self.rows is not None:
            own = _shares(self.rows, placement.replicas)
            self._first, self._own = sum(own[: placement.replica]), own[placement.replica]
            self.sizes = _shares(self._own, placement.micro_batches)

    def copy(self) -> "Batch":
        """One whose tensors a layer may change in place, without changing the caller's."""
        other = Batch(self._inputs, self._target, self.keywords, self._placement, self._device)
        other._copies = True
        return other

    @functools.cached_property
    def inputs(self) -> Sequence[Any]:
        return self._cut(self._inputs)

    @functools.cached_property
    def targets(self) -> Sequence[Any]:
        return self._cut(self._target)

    def keywords_for(self, callee: Callee, micro_batch: int) -> dict[str, Any]:
        taken = {}
        for name, value in self.keywords.items():
            if callee.takes(name):
                if name not in self._cut_keywords:
                    self._cut_keywords[name] = self._cut(value)
                taken[name] = self._cut_keywords[name][micro_batch]
        return taken

    def digests(self) -> dict[str, list[str]]:
        parts = {**self.keywords, "inputs": self._inputs, "target": self._target}
        return {
            name: [digest(tensor) for tensor in tensors_in(value)]
            for name, value in parts.items()
            if value is not None
        }

    def _has_rows(self, tensor: Tensor) -> bool:
        return bool(tensor.ndim > 0 and tensor.shape[0] == self.rows)

    def _cut(self, value: Any) -> Sequence[Any]:
        count = self._placement.micro_batches
        if isinstance(value, Tensor) and self._has_rows(value):
            own = value.narrow(0, self._first, self._own).to(self._device, copy=self._copies)
            # Autograd would take a change of one plain view for a change of all.
            return list(own.unsafe_split_with_sizes(self.sizes or ()))
        if isinstance(value, Tensor):
            return [value.to(self._device, copy=self._copies)] * count
        if next(tensors_in(value), None) is None:
            return [value] * count
        if isinstance(value, Mapping):
            columns = zip(*map(self._cut, value.values()), strict=True)
            return [dict(zip(value, parts, strict=True)) for parts in columns]
        make = getattr(value, "_make", type(value))  # a named tuple has its own way
        return [make(parts) for parts in zip(*map(self._cut, value), strict=True)]


class Limit:
    """The largest batch, by the shape of its first input."""

    def __init__(self, first: Sequence[int], stated: Sequence[int | None]) -> None:
        self.first = list(first)
        most = [*stated, *[None] * (len(first) - len(stated))]
        self.most = [own if one is None else one for own, one in zip(first, most, strict=False)]
        self._stated = list(stated)

    def problem_with(self, shape: Sequence[int]) -> str | None:
        if len(self._stated) > len(shape):
            return f"max_shape is {self._stated}, but inputs has only {len(shape)} axes."
        if len(shape) == len(self.most) and all(map(int.__le__, shape, self.most)):
            return None
        origin = "max_shape" if self._stated else "the first batch"
        return (
            f"inputs has shape {list(shape)}, which exceeds the maximum of {self.most} that "
            f"{origin} set. Give the Pipeline a max_shape that every batch fits in."
        )

    def room_for(self, layout: Layout, placement: Placement, autocast: bool) -> int:
        """Estimates the bytes that the first micro-batch's output has in the largest one."""
        if layout.rows == 0:
            return 0
        most_rows = _shares(_shares(self.most[0], placement.replicas)[0], placement.micro_batches)[
            0
        ]
        room = 0
        for _, shape, _, dtype, _ in layout.tensors:
            # A later call may be outside autocast.
            width = max(dtype.itemsize, 4 if autocast and dtype.is_floating_point else 1)
            size = -(-math.prod(shape) * width * most_rows // layout.rows)
            room += aligned(math.ceil(size * self._growth(shape)))
        return room

    def _growth(self, shape: Sequence[int]) -> float:
        growth = 1.0
        for first, most in zip(self.first[1:], self.most[1:], strict=True):
            # An attention mask has the sequence's axis twice.
            twice = shape[1:].count(first) > self.first[1:].count(first) and first > 1
            growth *= (most / max(first, 1)) ** (2 if twice else 1)
        return growth * _SLACK if growth > 1 else 1


def _shares(whole: int, parts: int) -> list[int]:
    """As torch.tensor_split cuts."""
    each, more = divmod(whole, parts)
    return [each + 1] * more + [each] * (parts - more)


def _shape_of(name: str, value: Any) -> tuple[int, ...]:
    for tensor in tensors_in(value):
        if tensor.ndim > 0:
            return tuple(tensor.shape)
    raise InputError(
        f"{name} is a {type(value).__qualname__} without a tensor that has rows. Give a "
        "torch.Tensor whose first axis is the batch, or a tuple or a dict of them."
    )
