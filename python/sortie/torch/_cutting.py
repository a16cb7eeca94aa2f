"""Cuts the values of a batch into one replica's micro-batches."""

import copy
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sortie._errors import InputError
from sortie.torch._layers import captured_by
from sortie.torch._trees import attributes_of, tensors_in


@dataclasses.dataclass
class Cutter:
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
            if any(map(self.has_rows, _hidden_in(value, set()))):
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


def numbers_in(value: Any) -> Iterator[Tensor]:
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
            yield from numbers_in(part)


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


def _hidden_in(value: Any, seen: set[int], depth: int = 4) -> Iterator[Any]:
    if isinstance(value, nn.Parameter | nn.Module | type | type(sys)) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    elif depth > 0:
        for part in (*captured_by(value), *attributes_of(value).values()):
            yield from _hidden_in(part, seen, depth - 1)
