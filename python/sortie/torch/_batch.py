"""A global batch, and this replica's micro-batches of it."""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sortie._errors import InputError
from sortie.torch._cutting import Cutter, numbers_in
from sortie.torch._layers import Callee
from sortie.torch._links import Layout, aligned
from sortie.torch._placement import Placement
from sortie.torch._trees import quick_digest, tensors_in

# Strides and padding round, so an output may grow a little faster than the input.
_SLACK = 1.25

PARTS = ("inputs", "target", "keywords")
Marks: TypeAlias = tuple[int | None, ...]  # a checksum of each part that a rank has
_MARK_BITS = 20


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
        self.has_target = target is not None
        self.shape = None if inputs is None else _shape_of("inputs", inputs)
        self.rows = None if self.shape is None else self.shape[0]
        if self.rows is None and 0 in placement.own_chunks:
            raise InputError("inputs is None, but this rank has the first layer.")
        if self.rows is None and self.has_target:
            self.rows = _shape_of("target", target)[0]
        if self.rows is None and next(tensors_in(keywords), None) is not None:
            raise InputError("keyword inputs need inputs or a target, which tell the batch's rows.")
        self.sizes = None  # of the micro-batches
        first = 0
        if self.rows is not None:
            own = _shares(self.rows, placement.replicas)
            first = sum(own[: placement.replica])
            self.sizes = _shares(own[placement.replica], placement.micro_batches)
        self._cutter = Cutter(self.rows, first, self.sizes or [0] * placement.micro_batches, device)
        if self.has_target and not any(map(self._cutter.has_rows, tensors_in(target))):
            raise InputError(
                f"inputs has {self.rows} rows, but the target's shape is "
                f"{list(_shape_of('target', target))}. The first axis of both is the batch."
            )
        self.is_cut = self.rows != 1 and placement.replicas * placement.micro_batches > 1
        for name, value in self._named().items() if self.is_cut else ():
            self._cutter.check(name, value)

    def copy(self) -> "Batch":
        """One whose tensors a layer may change in place, without changing the caller's."""
        other = Batch(self._inputs, self._target, self.keywords, self._placement, self._device)
        other._cutter.copies = True
        return other

    @functools.cached_property
    def inputs(self) -> Sequence[Any]:
        return self._cutter.cut(self._inputs)

    @functools.cached_property
    def targets(self) -> Sequence[Any]:
        return self._cutter.cut(self._target)

    def keywords_for(self, callee: Callee, micro_batch: int) -> dict[str, Any]:
        taken = {}
        for name, value in self.keywords.items():
            if callee.takes(name):
                if name not in self._cut_keywords:
                    self._cut_keywords[name] = self._cutter.cut(value)
                taken[name] = self._cut_keywords[name][micro_batch]
        return taken

    def sources(self, loss: Callee, micro_batch: int) -> list[Tensor]:
        """The tensors with rows that the loss gets."""
        given = tensors_in((self.targets[micro_batch], self.keywords_for(loss, micro_batch)))
        pairs = zip(given, self._given_to(loss), strict=True)
        return [part for part, whole in pairs if self._cutter.has_rows(whole)]

    def whole_and_own(self, loss: Callee) -> tuple[list[Tensor], list[Tensor]]:
        """The same for all rows, and for this replica's."""
        whole = [one.to(self._device) for one in self._given_to(loss) if self._cutter.has_rows(one)]
        return whole, [self._cutter.own_rows(tensor) for tensor in whole]

    @functools.cached_property
    def digests(self) -> dict[str, list[str]]:
        named = self._named().items()
        return {name: [quick_digest(one) for one in numbers_in(value)] for name, value in named}

    @functools.cached_property
    def marks(self) -> Marks:
        rest = dict(self.digests)
        parts = rest.pop("inputs", None), rest.pop("target", None), sorted(rest.items())
        return tuple(
            zlib.crc32(repr(part).encode()) % (1 << _MARK_BITS) if part else None for part in parts
        )

    def _named(self) -> dict[str, Any]:
        named = {**self.keywords, "inputs": self._inputs, "target": self._target}
        return {name: value for name, value in named.items() if value is not None}

    def _given_to(self, loss: Callee) -> list[Tensor]:
        taken = [value for name, value in self.keywords.items() if loss.takes(name)]
        return list(tensors_in((self._target, taken)))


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
