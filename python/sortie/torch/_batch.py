"""A global batch, and this replica's micro-batches of it."""

import copy
import dataclasses
import functools
import itertools
import math
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from sortie._errors import InputError
from sortie.torch._layers import Callee, reachable
from sortie.torch._links import Layout, aligned
from sortie.torch._setup import Placement
from sortie.torch._trees import attributes_of, digest, tensors_in

# Strides and padding round, so an output may grow a little faster than the input.
_SLACK = 1.25

PARTS = ("inputs", "target", "keywords")
Marks: TypeAlias = tuple[int | None, ...]  # a checksum of each part that a rank has
_MARK_BITS = 20


class Batch:
    """Cuts only what this rank's layers ask for."""

    def __init__(
        self, inputs: Any, target: Any, keywords: dict[str, Any], placement: Placement
    ) -> None:
        self._inputs, self._target, self.keywords = inputs, target, keywords
        self._placement = placement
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
        sizes = self.sizes or [0] * placement.micro_batches
        self._cutter = _Cutter(self.rows, first, sizes, placement.device)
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
        other = Batch(self._inputs, self._target, self.keywords, self._placement)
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
        cutter = self._cutter
        whole = [one.to(cutter.device) for one in self._given_to(loss) if cutter.has_rows(one)]
        return whole, [cutter.own_rows(tensor) for tensor in whole]

    @functools.cached_property
    def digests(self) -> dict[str, list[str]]:
        named = self._named().items()
        return {name: [digest(one, quick=True) for one in _numbers_in(of)] for name, of in named}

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
        most_rows = -(-self.most[0] // (placement.replicas * placement.micro_batches))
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


@dataclasses.dataclass
class _Cutter:
    rows: int | None  # of the whole batch
    first: int  # this replica's first row
    sizes: Sequence[int]  # of its micro-batches
    device: torch.device
    copies: bool = False

    def has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor | np.ndarray) and bool(value.shape[:1] == (self.rows,))

    def own_rows(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(0, self.first, sum(self.sizes))

    def cut(self, value: Any) -> Sequence[Any]:
        count = len(self.sizes)
        if isinstance(value, Tensor) and self.has_rows(value):
            own = self.own_rows(value).to(self.device, copy=self.copies)
            # Autograd would take a change of one plain view for a change of all.
            return list(own.unsafe_split_with_sizes(self.sizes))
        if isinstance(value, Tensor):
            return [value.to(self.device, copy=self.copies)] * count
        if self.has_rows(value):
            return [value[part].copy() for part in self._slices()]
        if _is_block_mask(value):
            return [self._part_of_mask(value, part) for part in self._slices()]
        fields = _parts_of(value)
        columns = [] if fields is None else [self.cut(part) for part in fields.values()]
        if fields is None or all(
            column[0] is part for column, part in zip(columns, fields.values(), strict=True)
        ):
            return [value] * count
        return [
            _with_parts(value, dict(zip(fields, parts, strict=True)))
            for parts in zip(*columns, strict=True)
        ]

    def check(self, name: str, value: Any) -> None:
        """Refuses what may be meant for each row, and yet would go whole to every micro-batch."""
        if isinstance(value, Tensor | np.ndarray) or _is_block_mask(value):
            return
        fields = _parts_of(value)
        if fields is None:
            hidden = reachable(value, 4, {}, attributes=True)
            if any(self.has_rows(one) and not isinstance(one, nn.Parameter) for one in hidden):
                raise InputError(
                    f"{name} has a {type(value).__qualname__} that holds a tensor with the batch's "
                    f"{self.rows} rows, and cannot be cut into micro-batches. Pass the tensor "
                    "itself, or in a tuple, a dict or a dataclass."
                )
            return
        if (
            isinstance(value, list)
            and len(value) == self.rows
            and not all(any(map(self.has_rows, tensors_in(part))) for part in value)
        ):
            raise InputError(
                f"{name} has a list with an item for each of the {self.rows} rows, and lists are "
                "not cut into micro-batches. Make it a tensor or a NumPy array, or a tuple if all "
                "rows share it."
            )
        for part in fields.values():
            self.check(name, part)

    def _slices(self) -> Iterator[slice]:
        ends = itertools.accumulate(self.sizes, initial=self.first)
        return itertools.starmap(slice, itertools.pairwise(ends))

    def _part_of_mask(self, mask: Any, rows: slice) -> Any:
        """Its function is asked about rows by their numbers in the whole batch."""
        part = copy.copy(mask)
        for name, value in vars(mask).items():
            if self.has_rows(value):
                setattr(part, name, value[rows])
        # A tensor, as a compiled kernel would be made anew for each number.
        first = torch.tensor(rows.start, dtype=torch.int32, device=mask.kv_indices.device)
        whole = mask.mask_mod
        part.mask_mod = lambda row, head, query, key: whole(row + first, head, query, key)
        return part


def _numbers_in(value: Any) -> Iterator[Tensor]:
    """All that may be cut, as tensors."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, np.ndarray):
        if value.size and not value.dtype.hasobject:
            yield torch.from_numpy(value.flatten().view(np.uint8))
    elif _is_block_mask(value):
        yield from tensors_in(vars(value))
    else:
        for part in (_parts_of(value) or {}).values():
            yield from _numbers_in(part)


def _is_block_mask(value: Any) -> bool:
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return module is not None and isinstance(value, module.BlockMask)


def _parts_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return attributes_of(value) if is_record else None


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping):
        return parts
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())  # a named tuple has its own way
    other = copy.copy(value)
    for name, part in parts.items():
        object.__setattr__(other, name, part)  # it may be frozen
    return other
