"""What the ranks settle when they make a Pipeline, before any builds a layer."""

import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sortie import _native
from sortie._errors import InputError
from sortie._staging import flags_of
from sortie.torch._world import World, script_rank

pipeline_numbers = itertools.count(1)


class Placement:
    """Where each layer runs. A chunk is a run of layers; a stage may have several."""

    def __init__(self, world: World, outline: _native.ChainOutline, layers: Sequence[str]) -> None:
        self.outline, self.device = outline, _choose_device(world, outline)
        self.chunks = [layers[first:end] for first, end, _ in outline.chunks]
        self.stage_of = [stage for *_, stage in outline.chunks]
        self.chunk_of = {name: chunk for chunk, names in enumerate(self.chunks) for name in names}
        self.places = outline.places  # by rank: the replica and the stage
        self.replica, self.stage = self.places[world.rank]
        self.replicas = 1 + max(replica for replica, _ in self.places)
        self.micro_batches = outline.micro_batches
        self.own_chunks = [chunk for chunk, at in enumerate(self.stage_of) if at == self.stage]
        self._ranks = {place: rank for rank, place in enumerate(self.places)}

    def rank_of(self, stage: int, replica: int) -> int:
        return self._ranks[replica, stage]

    def rank_with(self, chunk: int) -> int:
        """In this rank's replica."""
        return self.rank_of(self.stage_of[chunk], self.replica)

    def copies_of(self, stages: Sequence[int]) -> int:
        return self.replicas * len(stages)

    def name_of(self, chunk: int) -> str:
        first, last = self.chunks[chunk][0], self.chunks[chunk][-1]
        return f'layer "{first}"' if first == last else f'layers "{first}" to "{last}"'


def check_arguments(
    loss_fn: object, optimizer: object, clip_norm: Any, max_shape: Any, tied: list[list[str]]
) -> None:
    if not callable(loss_fn):
        raise InputError(f"loss_fn is a {type(loss_fn).__qualname__}, but must be a function.")
    if type(loss_fn).__module__.startswith("torch.") and getattr(loss_fn, "reduction", "") == "sum":
        raise InputError('loss_fn has reduction="sum", but must return a mean, or (sum, count).')
    if not callable(optimizer):
        raise InputError(
            f"optimizer is a {type(optimizer).__qualname__}, but must be a function that makes one "
            "from this rank's parameters, as in `lambda params: torch.optim.AdamW(params)`."
        )
    if clip_norm is not None and not clip_norm > 0:
        raise InputError(f"clip_norm is {clip_norm}, but must be above 0, or None for no clipping.")
    if not isinstance(max_shape, Sequence) or not all(
        size is None or (isinstance(size, int) and size > 0) for size in max_shape
    ):
        raise InputError(f"max_shape is {max_shape!r}, but must be a shape, as in (32, 512).")
    if any(len(names) < 2 or len(names[0]) == 1 for names in tied):
        raise InputError('tied must list groups of names, as in [("0.weight", "9.weight")].')


def outline_of(
    layers: Sequence[str], settings: Mapping[str, Any], number: int
) -> _native.ChainOutline:
    """The settings are flags of `sortie run`, which judges them as it does its own."""
    outline = _native.ChainOutline(script_rank(), flags_of(settings), layers)
    if "--out" in (_native.script_flags() or {}):  # which all Pipelines get
        outline.out = subfolder_of(outline.out, number)
    return outline


def subfolder_of(out: str | os.PathLike[str], number: int) -> str:
    return os.path.join(out, f"pipeline-{number}") if number > 1 else os.fspath(out)


def check_agreement(world: World, outline: _native.ChainOutline, own: Mapping[str, Any]) -> None:
    facts = {
        "mesh": outline.places,
        "schedule": os.path.basename(outline.schedule),
        "micro_batches": outline.micro_batches,
        **own,
        "cuts": outline.chunks,
        "device": outline.device,
        "checkpoints": (outline.checkpoint, outline.saves, outline.resume, bool(outline.out)),
        "other settings": outline.digest,
    }
    first, *others = world.all_gather({name: repr(value) for name, value in facts.items()})
    for rank, other in enumerate(others, 1):
        for name in facts:
            if other[name] != first[name]:
                values = f" ({other[name]} against {first[name]})"
                shown = name not in ("mesh", "other settings") and len(values) < 200
                raise world.refusal(
                    f"rank {rank} differs from rank 0 in its {name}{values if shown else ''}. "
                    "Every rank must make the same Pipeline."
                )
    world.agree(outline.problem_with_out() if world.rank == 0 else None)


def _choose_device(world: World, outline: _native.ChainOutline) -> torch.device:
    """A GPU for each rank if all have one, in the eyes of both PyTorch and Sortie."""
    usable = all(world.all_gather(outline.device != "cpu" and torch.cuda.is_available()))
    if outline.device == "cuda" and not usable:
        raise world.refusal('the device is cuda, but PyTorch finds no GPU. Use device="cpu".')
    surveys = world.all_gather(outline.survey(usable).hex())
    try:
        gpu, reason = outline.choose_gpu([bytes.fromhex(survey) for survey in surveys])
    except InputError as error:
        raise world.refusal(str(error)) from None
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.cuda.init()  # which makes its generator
        return torch.device("cuda", gpu)
    if usable and world.rank == 0:
        warnings.warn(f"the Pipeline computes on the CPU: {reason}.", stacklevel=4)
    return torch.device("cpu")
