"""Tensors as the carrier's checkpoints have them: bytes, under a name and a slot."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sortie import _native
from sortie._errors import InputError
from sortie.torch._trees import digest, on_cpu
from sortie.torch._world import World

_REFERENCE = "a piece of the checkpoint"


class Pieces:
    """What a rank holds of a checkpoint that is about to be saved."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, str], tuple[Tensor, Sequence[int], bool]] = {}

    def add(
        self, name: str, slot: str, value: Any, copies: Sequence[int], spare: bool = False
    ) -> Any:
        """Returns what stands for the value in the outline. See StateItem for the last two."""
        if not _is_plain_memory(value):
            return on_cpu(value)
        self._held[name, slot] = value, copies, spare
        return _REFERENCE, name, slot, tuple(value.shape), value.stride(), value.dtype

    def settle_differences(self, world: World) -> None:
        """Copies each save some of a tensor's bytes, so one that differs saves the first one's."""
        places = {
            key: (spare, copies.index(world.rank)) for key, (_, copies, spare) in self._held.items()
        }
        holders: dict[tuple[str, str], list[tuple[tuple[bool, int], int]]] = {}
        for rank, held in enumerate(world.all_gather(places)):
            for key, place in held.items():
                holders.setdefault(key, []).append((place, rank))
        own = {key: self._memory_of(key) for key in places if len(holders[key]) > 1}
        digests = world.all_gather({key: digest(one, quick=True) for key, one in own.items()})
        for key, found in holders.items():
            first, *others = (rank for _, rank in sorted(found))
            if readers := [rank for rank in others if digests[rank][key] != digests[first][key]]:
                memory = world.share(first, readers, functools.partial(on_cpu, own.get(key)))
                if world.rank in readers:
                    self._held[key] = memory, *self._held[key][1:]

    def _memory_of(self, key: tuple[str, str]) -> Tensor:
        tensor = self._held[key][0]
        return tensor.as_strided((tensor.numel(),), (1,))

    def items(self) -> list[tuple[str, str, int, int, bool, Sequence[int], bool]]:
        """Valid while this lasts."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return [
            (name, slot, tensor.data_ptr(), tensor.nbytes, tensor.is_cuda, copies, spare)
            for (name, slot), (tensor, copies, spare) in self._held.items()
        ]


@dataclass
class Piece:
    """A tensor that has yet to be read."""

    stored: _native.StoredCheckpoint
    name: str
    slot: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def problem(self) -> str | None:
        try:
            self.read("meta")  # whose address is 0, so nothing is copied
        except InputError as error:
            return str(error)
        return None

    def read(self, device: str = "cpu") -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        self.stored.read(self.name, self.slot, tensor.data_ptr(), tensor.nbytes)
        return tensor


def resolve(values: dict[Any, Any], stored: _native.StoredCheckpoint) -> None:
    for key, value in values.items():
        if type(value) is tuple and value and type(value[0]) is str and value[0] == _REFERENCE:
            values[key] = Piece(stored, *value[1:])


def _is_plain_memory(value: Any) -> bool:
    """Without gaps, in any order, and worth an entry in the manifest."""
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_conj() or value.is_neg() or value.is_meta)
        and value.numel() > 1
        and value.stride() == torch.empty_like(value, device="meta").stride()
    )
