"""How a value crosses from one chunk to the next.

Its tensors lie side by side in a slot of the carrier's arena. All else is their layout, which goes
to the reader once. After that, DATA_IS_READY has only its number, so no GPU waits for a header.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sortie.torch._trees import TENSOR, Skeleton, on_cpu, put_together, take_apart
from sortie.torch._world import World

# Layouts count from 1.
EMPTY = 0
DETOUR = -1  # it did not fit in its slot, and has gone by the control line
NOTHING = (EMPTY, 0)

ALIGNMENT = 64
_MOST_LAYOUTS = 1024


@dataclass
class Layout:
    skeleton: Skeleton
    rows: int  # of the micro-batch
    tensors: list[Any]  # of each: its offset, shape, strides, dtype, and whether it has a gradient
    size: int

    @staticmethod
    def of(skeleton: Skeleton, rows: int, tensors: list[Tensor]) -> "Layout":
        layout = Layout(skeleton, rows, [], 0)
        for tensor in tensors:
            # Without gaps, but in the same order, so that channels_last stays so.
            strides = torch.empty_like(tensor, device="meta").stride()
            layout.tensors.append(
                (layout.size, tuple(tensor.shape), strides, tensor.dtype, tensor.requires_grad)
            )
            layout.size += aligned(tensor.numel() * tensor.element_size())
        return layout

    def views(self, arena: Tensor, slot: int) -> list[Tensor]:
        return [
            alias(arena, dtype, (slot + offset) // dtype.itemsize, shape, strides)
            for offset, shape, strides, dtype, _ in self.tensors
        ]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def alias(
    memory: Tensor,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Tensor:
    """Unlike a view, it has a version counter of its own."""
    empty = torch.empty(0, dtype=dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), offset, shape, strides)


class _End:
    def __init__(self, world: World, peer: int, name: str, device: torch.device) -> None:
        self._world, self._peer, self._name = world, peer, name
        self._arena = torch.empty(0, device=device)
        self._room = 0
        self._layouts: dict[Any, Any] = {}
        self._slots: dict[tuple[int, int], Any] = {}  # by slot and layout

    def connect(self, arena: Tensor, room: int) -> None:
        self._arena, self._room = arena, room

    def begin_round(self) -> None:
        # Both ends have seen the same layouts, so they forget them together.
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
            self._slots.clear()


class Writer(_End):
    def write(
        self, value: Any, rows: int, micro_batch: int, slot: int
    ) -> tuple[list[Tensor], tuple[int, int]]:
        """Returns the value's tensors, and the number and the size of their layout."""
        skeleton, tensors = (TENSOR, [value]) if type(value) is Tensor else take_apart(value)
        key = (skeleton, rows, *[(t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors])
        known = self._layouts.get(key)
        if known is None:
            layout = Layout.of(skeleton, rows, tensors)
            if layout.size > self._room:
                warnings.warn(
                    f"{self._name} has outgrown the {self._room} bytes that the first batch led "
                    "the Pipeline to expect, and goes by a slow route. State a larger max_shape.",
                    stacklevel=1,
                )
                self.detour(value, rows, micro_batch)
                return tensors, (DETOUR, 0)
            known = self._layouts[key] = (len(self._layouts) + 1, layout)
            self._world.post([self._peer], f"{self._name} as {known[0]}", vars(layout))
        number, layout = known
        views = self._slots.get((slot, number))
        if views is None:
            views = self._slots[slot, number] = layout.views(self._arena, slot)
        for view, tensor in zip(views, tensors, strict=True):
            view.copy_(tensor.detach())
        return tensors, (number, layout.size)

    def detour(self, value: Any, rows: int, micro_batch: int) -> Layout:
        """Needs no carrier, and has room for anything."""
        skeleton, tensors = take_apart(value)
        layout = Layout.of(skeleton, rows, tensors)
        sent = vars(layout), on_cpu(tensors)
        self._world.post([self._peer], f"{self._name} in {micro_batch}", sent)
        return layout


class Reader(_End):
    def read(self, number: int, micro_batch: int, slot: int) -> tuple[Any, int, list[Tensor]]:
        """Returns a copy of the value, its rows, and the leaves that will get its gradients.

        The copy frees the slot, and lets a layer keep its input or change it in place.
        """
        found = self._slots.get((slot, number)) or self._open(number, micro_batch, slot)
        layout, views, leaves = found
        if layout.skeleton is TENSOR:
            return views[0].clone(), layout.rows, leaves
        return put_together(layout.skeleton, (view.clone() for view in views)), layout.rows, leaves

    def _open(
        self, number: int, micro_batch: int, slot: int
    ) -> tuple[Layout, list[Tensor], list[Tensor]]:
        if number == DETOUR:
            fields, copies = self._world.collect(self._peer, f"{self._name} in {micro_batch}")
            layout, views = Layout(**fields), [copy.to(self._arena.device) for copy in copies]
        else:
            if number not in self._layouts:
                fields = self._world.collect(self._peer, f"{self._name} as {number}")
                self._layouts[number] = Layout(**fields)
            layout = self._layouts[number]
            views = layout.views(self._arena, slot)
        if layout.skeleton == TENSOR:
            layout.skeleton = TENSOR
        leaves = [
            view.requires_grad_()
            for view, (*_, has_gradient) in zip(views, layout.tensors, strict=True)
            if has_gradient
        ]
        if number != DETOUR:
            self._slots[slot, number] = layout, views, leaves
        return layout, views, leaves
