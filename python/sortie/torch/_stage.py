"""What a rank does when one of its interceptors fires.

The carrier calls forward, backward and weight for every micro-batch, so these do little else.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sortie._errors import InputError
from sortie.torch._backward import Work, input_gradients, leaves_below
from sortie.torch._batch import Batch
from sortie.torch._gradients import Gradients
from sortie.torch._layers import Callee, own_randomness
from sortie.torch._links import DETOUR, EMPTY, NOTHING, Layout, Reader, Writer
from sortie.torch._placement import Placement
from sortie.torch._world import World

# Places in a rank's totals, as in base/totals.h. Evaluation has no norm, and uses its place to tell
# all ranks that the last stage has kept its outputs.
_SQUARED_NORM, _LOSS_SUM, _LOSS_COUNT = 0, 4, 5
_CLIP_GUARD = 1e-6  # as in clip_grad_norm_


@dataclass
class _Chunk:
    layers: list[Callee]
    unchecked: set[nn.Parameter] | None  # its parameters, until a graph has shown no others
    # Each is None at its end of the chain.
    inputs: Reader | None = None
    input_gradients: Writer | None = None
    outputs: Writer | None = None
    output_gradients: Reader | None = None


@dataclass
class Update:
    optimizer: torch.optim.Optimizer
    gradients: Gradients
    clip_norm: float | None


def summarize(loss_sum: float, count: float, squared_norm: float) -> tuple[float, float]:
    """The loss, and the norm of its gradient. Backward starts from the loss's sum."""
    if count == 0:
        return (0.0 if math.isfinite(loss_sum) else loss_sum), math.sqrt(squared_norm)
    return loss_sum / count, math.sqrt(squared_norm) / count


class Stage:
    def __init__(
        self,
        world: World,
        placement: Placement,
        layers: Mapping[str, nn.Module],
        loss_fn: Callable[..., Any],
        splits_backward: bool,
        device: torch.device,
    ) -> None:
        self._world, self._placement, self._device = world, placement, device
        self._modules = list(layers.values())
        self._splits_backward = splits_backward
        self._loss = Callee("loss_fn", loss_fn, given=2)
        self._chunks = {index: self._make_chunk(index, layers) for index in placement.own_chunks}
        self._ends: list[tuple[int, Reader | Writer]] = [
            (boundary, end)
            for index, chunk in self._chunks.items()
            for boundary, end in (
                (index - 1, chunk.inputs),
                (index - 1, chunk.input_gradients),
                (index, chunk.outputs),
                (index, chunk.output_gradients),
            )
            if end is not None
        ]
        self.keywords = self._loss.keywords.union(
            *(layer.keywords for chunk in self._chunks.values() for layer in chunk.layers)
        )
        self._totals = torch.empty(0)
        self._seeds: dict[tuple[int, torch.dtype], Tensor] = {}

        # Of the round.
        self._batch: Batch
        self._update: Update | None = None
        self._when = ""
        self._without_autocast: Any = None
        self._saved: dict[tuple[int, int], tuple[list[Tensor], list[Tensor], Tensor | None]] = {}
        self._deferred: dict[tuple[int, int], list[Work]] = {}
        self._losses: list[tuple[Tensor, int, Any]] = []  # each with its weight and its count
        self._outputs: dict[int, Any] = {}

    def connect(self, arena: Any, totals: Any, rooms: Sequence[int]) -> None:
        """Takes the carrier's memory, through DLPack."""
        self._totals = torch.from_dlpack(totals)
        for boundary, end in self._ends:
            end.connect(torch.from_dlpack(arena), rooms[boundary])

    def begin_round(self, batch: Batch, when: str, update: Update | None) -> None:
        """Without `update`, the round evaluates."""
        self._batch, self._when, self._update = batch, when, update
        self._without_autocast = contextlib.nullcontext()
        if torch.is_autocast_enabled(self._device.type):
            self._without_autocast = torch.autocast(self._device.type, enabled=False)
        for _, end in self._ends:
            end.begin_round()
        if update is not None:
            update.gradients.begin()

    def end_round(self) -> list[Any]:
        """Returns the outputs that it kept."""
        outputs = [value for _, value in sorted(self._outputs.items())]
        for of_round in (self._saved, self._deferred, self._losses, self._outputs):
            of_round.clear()
        del self._batch
        return outputs

    def probe(self, batch: Batch, when: str) -> dict[int, Layout]:
        """The outputs of its chunks for the first micro-batch. It leaves no trace."""
        buffers = [
            (module, name, buffer, buffer.clone())
            for layer in self._modules
            for module in layer.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self.begin_round(batch.copy(), when, None)
        layouts = {}
        with torch.no_grad(), own_randomness(self._device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # checkpoint
            for index, chunk in self._chunks.items():
                value, rows, _ = self._take_input(chunk, 0, 0, DETOUR)
                if chunk.outputs is not None:
                    value = self._run_layers(chunk, value, 0) if rows else None
                    layouts[index] = chunk.outputs.detour(value, rows, 0)
            for module, name, buffer, values in buffers:
                setattr(module, name, buffer.copy_(values))
        self.end_round()
        return layouts

    def forward(
        self, index: int, micro_batch: int, slot: int, layout: int, output_slot: int
    ) -> tuple[int, int]:
        chunk = self._chunks[index]
        value, rows, leaves = self._take_input(chunk, micro_batch, slot, layout)
        if rows == 0:
            return NOTHING
        value = self._run_layers(chunk, value, micro_batch)
        if chunk.outputs is None:
            self._finish_chain(index, micro_batch, value, rows, leaves)
            return NOTHING
        try:
            tensors, written = chunk.outputs.write(value, rows, micro_batch, output_slot)
        except BaseException:
            self._blame(f"the output of {chunk.layers[-1].name}", micro_batch)
            raise
        if self._update is not None:
            self._saved[index, micro_batch] = [t for t in tensors if t.requires_grad], leaves, None
        return written

    def backward(
        self, index: int, micro_batch: int, slot: int, layout: int, output_slot: int
    ) -> tuple[int, int]:
        saved = self._saved.pop((index, micro_batch), None)
        if saved is None:
            return NOTHING
        chunk = self._chunks[index]
        outputs, leaves, seed = saved
        if chunk.unchecked is not None:
            self._refuse_strays(index, outputs, chunk.unchecked)
            chunk.unchecked = None
        gradients = [] if seed is None else [seed]
        if chunk.output_gradients is not None and layout != EMPTY:
            received = chunk.output_gradients.read(layout, micro_batch, slot)[0]
            if type(received) is Tensor:
                gradients = [received]
            else:
                outputs = [t for t, one in zip(outputs, received, strict=True) if one is not None]
                gradients = [one for one in received if one is not None]
        if not gradients:
            return NOTHING
        try:
            with self._without_autocast:
                if self._splits_backward:
                    self._deferred[index, micro_batch] = input_gradients(outputs, gradients, leaves)
                else:
                    torch.autograd.backward(outputs, gradients)
        except BaseException:
            self._blame(f"the backward of {self._placement.name_of(index)}", micro_batch)
            raise
        if chunk.input_gradients is None or not leaves:
            return NOTHING
        found = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        value = found[0] if len(found) == 1 and found[0] is not None else found
        return chunk.input_gradients.write(value, 0, micro_batch, output_slot)[1]

    def weight(self, index: int, micro_batch: int) -> None:
        try:
            with self._without_autocast:
                for work in self._deferred.pop((index, micro_batch), ()):
                    work()
        except BaseException:
            self._blame(f"the backward of {self._placement.name_of(index)}", micro_batch)
            raise

    def shared_gradients(self, index: int) -> int:
        assert self._update is not None
        return self._update.gradients.complete(index)

    def write_totals(self) -> None:
        totals = self._totals
        if self._losses:
            losses, weights, counts = zip(*self._losses, strict=True)
            # Made on the host and copied without waiting, so that a GPU's queue does not run dry.
            factors = torch.tensor(weights, dtype=torch.float64, device="cpu")
            factors = factors.to(self._device, non_blocking=True)
            totals[_LOSS_SUM].copy_(torch.stack(losses).double().dot(factors))
            totals[_LOSS_COUNT].fill_(sum(n for n in counts if not isinstance(n, Tensor)))
            if counted := [n.to(self._device) for n in counts if isinstance(n, Tensor)]:
                totals[_LOSS_COUNT].add_(torch.stack(counted).double().sum())
        if self._outputs:
            totals[_SQUARED_NORM].fill_(1)
        if self._update and (squared_norm := self._update.gradients.squared_norm()) is not None:
            totals[_SQUARED_NORM].copy_(squared_norm)

    def update(self, loss_sum: float, count: float, squared_norm: float) -> None:
        """Every rank has the same totals, so either all update or none does."""
        assert self._update is not None
        loss, norm = summarize(loss_sum, count, squared_norm)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return
        factor = 1 / count if count else 1.0
        if self._update.clip_norm is not None:
            factor *= min(1.0, self._update.clip_norm / (norm + _CLIP_GUARD))
        try:
            with self._without_autocast:
                self._update.gradients.scale(factor)
                self._update.optimizer.step()
        except BaseException:
            self._world.place = f"{self._when}, the optimizer"
            raise

    def _make_chunk(self, index: int, layers: Mapping[str, nn.Module]) -> _Chunk:
        placement = self._placement
        names = placement.chunks[index]
        chunk = _Chunk(
            [Callee(f'layer "{name}"', layers[name]) for name in names],
            {parameter for name in names for parameter in layers[name].parameters()},
        )

        def end(peer: int, what: str) -> tuple[World, int, str, torch.device]:
            name = f'{what} layer "{placement.chunks[min(index, peer)][-1]}"'
            return self._world, placement.rank_with(peer), name, self._device

        if index > 0:
            chunk.inputs = Reader(*end(index - 1, "the output of"))
            chunk.input_gradients = Writer(*end(index - 1, "the gradient for"))
        if index + 1 < len(placement.chunks):
            chunk.outputs = Writer(*end(index + 1, "the output of"))
            chunk.output_gradients = Reader(*end(index + 1, "the gradient for"))
        return chunk

    def _refuse_strays(self, index: int, outputs: list[Tensor], own: set[nn.Parameter]) -> None:
        """No rank would sum a stray parameter's gradient, or update it."""
        for leaf in leaves_below(outputs):
            if isinstance(leaf, nn.Parameter) and leaf not in own:
                users = self._placement.name_of(index)
                users += " or loss_fn" if self._chunks[index].outputs is None else ""
                raise InputError(
                    f"a parameter of shape {list(leaf.shape)} is used by {users}, but belongs to "
                    "no such layer, so it would not be trained. Make the function or method that "
                    "uses it an nn.Module that holds it, among the layers, or freeze it."
                )

    def _take_input(
        self, chunk: _Chunk, micro_batch: int, slot: int, layout: int
    ) -> tuple[Any, int, list[Tensor]]:
        sizes = self._batch.sizes
        if chunk.inputs is None:
            assert sizes is not None
            return self._batch.inputs[micro_batch], sizes[micro_batch], []
        taken = (None, 0, []) if layout == EMPTY else chunk.inputs.read(layout, micro_batch, slot)
        if sizes is not None and sizes[micro_batch] != taken[1]:
            raise InputError(
                f"in {self._when}, micro-batch {micro_batch} has {taken[1]} rows on the first "
                f"stage and {sizes[micro_batch]} here. Give every rank the same batch."
            )
        return taken

    def _run_layers(self, chunk: _Chunk, value: Any, micro_batch: int) -> Any:
        batch = self._batch
        for layer in chunk.layers:
            try:
                if type(value) is Tensor and not batch.keywords:
                    value = layer.function(value)
                else:
                    value = layer.apply(value, batch.keywords_for(layer, micro_batch))
            except BaseException:
                self._blame(layer.name, micro_batch)
                raise
        return value

    def _finish_chain(
        self, index: int, micro_batch: int, output: Any, rows: int, leaves: list[Tensor]
    ) -> None:
        batch = self._batch
        if self._update is None and not batch.has_target:
            self._outputs[micro_batch] = output
            return
        try:
            keywords = batch.keywords_for(self._loss, micro_batch)
            loss = self._loss.function(output, batch.targets[micro_batch], **keywords)
            weight, count = rows, rows
            if isinstance(loss, tuple | list):
                loss, count = _sum_and_count(loss)
                weight = 1
            if not isinstance(loss, Tensor) or loss.ndim > 0 or loss.element_size() < 4:
                loss = _as_scalar(loss)
        except BaseException:
            self._blame("loss_fn", micro_batch)
            raise
        self._losses.append((loss.detach(), weight, count))
        if loss.requires_grad:
            seed = self._seeds.get((weight, loss.dtype))
            if seed is None:
                seed = self._seeds[weight, loss.dtype] = torch.full_like(loss, weight)
            self._saved[index, micro_batch] = [loss], leaves, seed

    def _blame(self, what: str, micro_batch: int) -> None:
        self._world.place = f"{self._when}, micro-batch {micro_batch}, {what}"


def _sum_and_count(result: Sequence[Any]) -> tuple[Any, Any]:
    if len(result) != 2:
        raise TypeError(f"loss_fn returned {len(result)} values. Return a mean, or (sum, count).")
    total, count = result
    return total, count.detach().reshape(()) if isinstance(count, Tensor) else count


def _as_scalar(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
    found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__qualname__
    raise TypeError(
        f"loss_fn returned a loss of {found}. Return a tensor with one number: a mean, or the "
        "first of (sum, count)."
    )
