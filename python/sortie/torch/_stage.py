"""What a rank does when one of its interceptors fires.

The carrier calls forward, backward and weight for every micro-batch, so these do little else.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sortie._errors import InputError
from sortie._native import Outcome
from sortie.torch._backward import Work, input_gradients, leaves_below
from sortie.torch._batch import PARTS, Batch
from sortie.torch._layers import Callee
from sortie.torch._links import DETOUR, EMPTY, NOTHING, Layout, Reader, Writer
from sortie.torch._loss import Loss, LossFunction
from sortie.torch._randomness import Randomness
from sortie.torch._setup import Placement
from sortie.torch._tally import Tally, moments_of
from sortie.torch._update import Update
from sortie.torch._world import World


@dataclass
class _Chunk:
    layers: list[Callee]
    first: int  # the number of its first layer
    unchecked: set[nn.Parameter] | None  # its parameters, until a graph has shown no others
    # Each is None at its end of the chain.
    inputs: Reader | None = None
    input_gradients: Writer | None = None
    outputs: Writer | None = None
    output_gradients: Reader | None = None


class Stage:
    def __init__(
        self,
        world: World,
        placement: Placement,
        layers: Mapping[str, nn.Module],
        loss_fn: Callable[..., Any],
        randomness: Randomness,
    ) -> None:
        self._world, self._placement, self._device = world, placement, placement.device
        self._modules = list(layers.values())
        self._splits_backward = placement.outline.splits_backward
        self.randomness = randomness
        self._loss_fn = LossFunction(
            loss_fn.to(self._device) if isinstance(loss_fn, nn.Module) else loss_fn
        )
        # Places at which numbers are drawn: the layers, the loss, and each chunk's I and W.
        self._loss_place = len(placement.chunk_of)
        self._ends: list[tuple[int, Reader | Writer]] = []  # each with the chunk before its link
        self._chunks = {index: self._make_chunk(index, layers) for index in placement.own_chunks}
        self.keywords = self._loss_fn.keywords.union(
            *(layer.keywords for chunk in self._chunks.values() for layer in chunk.layers)
        )
        self._totals: tuple[Tensor, Sequence[int]]  # and the places of the sums in them

        # Of the round.
        self._batch: Batch
        self._update: Update | None = None
        self._when = ""
        self._without_autocast: Any = None
        self._saved: dict[tuple[int, int], tuple[list[Tensor], list[Tensor], Tensor | None]] = {}
        self._deferred: dict[tuple[int, int], list[Work]] = {}
        self._loss: Loss
        self._hooked = False  # a layer has put a hook on a tensor
        self._outputs: dict[int, Any] = {}

    def connect(self, arena: Any, totals: Any, places: Sequence[int], rooms: Sequence[int]) -> None:
        """Takes the carrier's memory, through DLPack."""
        self._totals = torch.from_dlpack(totals), places
        for boundary, end in self._ends:
            end.connect(torch.from_dlpack(arena), rooms[boundary])

    def begin_round(self, batch: Batch, when: str, update: Update | None, marks: bool) -> None:
        """Without `update`, the round evaluates."""
        self._batch, self._when, self._update, self._hooked = batch, when, update, False
        self._loss = Loss(self._loss_fn, batch, self._world, self._placement)
        # Now, as a layer may change the batch in place.
        self._marks = batch.marks if marks else (None,) * len(PARTS)
        self._without_autocast = contextlib.nullcontext()
        if torch.is_autocast_enabled(self._device.type):
            self._without_autocast = torch.autocast(self._device.type, enabled=False)
        for _, end in self._ends:
            end.begin_round()
        if update is not None:
            update.begin()

    def end_round(self) -> list[Any]:
        """Returns the outputs that it kept."""
        outputs = [value for _, value in sorted(self._outputs.items())]
        for of_round in (self._saved, self._deferred, self._outputs):
            of_round.clear()
        if self._update is not None:
            self._update.release_hooks()
        del self._batch, self._loss
        return outputs

    def probe(self, batch: Batch, when: str) -> dict[int, Layout]:
        """The outputs of its chunks for the first micro-batch. It leaves no trace."""
        buffers = [
            (module, name, buffer, buffer.clone())
            for layer in self._modules
            for module in layer.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self.begin_round(batch.copy(), when, None, marks=False)
        layouts = {}
        for index, chunk in self._chunks.items():
            value, rows, _ = self._take_input(chunk, 0, 0, DETOUR)
            if chunk.outputs is not None:
                value = self._run_layers(chunk, value, 0) if rows else None
                layouts[index] = chunk.outputs.detour(value, rows, 0)
        with torch.no_grad():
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
        self.randomness.enter(self._loss_place + 1 + 2 * index, micro_batch)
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
        self.randomness.enter(self._loss_place + 2 + 2 * index, micro_batch)
        try:
            with self._without_autocast:
                for work in self._deferred.pop((index, micro_batch), ()):
                    work()
        except BaseException:
            self._blame(f"the backward of {self._placement.name_of(index)}", micro_batch)
            raise

    def complete_gradients(self, index: int) -> None:
        assert self._update is not None
        self._update.complete(index)

    def write_totals(self) -> None:
        loss, update, placement = self._loss, self._update, self._placement
        loss.check_counts()
        sums = loss.sums(self._device)
        if update is not None:
            if placement.stage == placement.stage_of[-1]:
                sums["divisor"] = loss.divisor() * (placement.replica == 0)
            with self._without_autocast, torch.no_grad():
                sums["with_hooks"] = update.run_hooks() or self._hooked
            sums["squared_norm"] = update.squared_norm()
        tally = Tally(**sums, with_outputs=bool(self._outputs), moments=moments_of(self._marks))
        tally.write(*self._totals)

    def update(self, outcome: Outcome, compared: bool = False) -> None:
        """Every rank has the same outcome, so either all update or none does."""
        assert self._update is not None
        tally = Tally.of(outcome.sums)
        sound = (compared or tally.batches_agree) and not tally.problem(outcome.correction)
        if not (sound and outcome.finite):
            return
        try:
            with self._without_autocast:
                self._update.apply(outcome.scale)
        except BaseException:
            self._world.place = f"{self._when}, the optimizer"
            raise

    def _make_chunk(self, index: int, layers: Mapping[str, nn.Module]) -> _Chunk:
        placement = self._placement
        names = placement.chunks[index]
        chunk = _Chunk(
            [Callee(f'layer "{name}"', layers[name]) for name in names],
            sum(map(len, placement.chunks[:index])),
            {parameter for name in names for parameter in layers[name].parameters()},
        )

        def end(kind: type[Reader | Writer], peer: int, what: str) -> Any:
            name = f'{what} layer "{placement.chunks[min(index, peer)][-1]}"'
            made = kind(self._world, placement.rank_with(peer), name, self._device)
            self._ends.append((min(index, peer), made))
            return made

        if index > 0:
            chunk.inputs = end(Reader, index - 1, "the output of")
            chunk.input_gradients = end(Writer, index - 1, "the gradient for")
        if index + 1 < len(placement.chunks):
            chunk.outputs = end(Writer, index + 1, "the output of")
            chunk.output_gradients = end(Reader, index + 1, "the gradient for")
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
        batch, hooks = self._batch, RemovableHandle.next_id
        for place, layer in enumerate(chunk.layers, chunk.first):
            self.randomness.enter(place, micro_batch)
            try:
                if type(value) is Tensor and not batch.keywords:
                    value = layer.function(value)
                else:
                    value = layer.apply(value, batch.keywords_for(layer, micro_batch))
            except BaseException:
                self._blame(layer.name, micro_batch)
                raise
        self._hooked |= RemovableHandle.next_id != hooks
        return value

    def _finish_chain(
        self, index: int, micro_batch: int, output: Any, rows: int, leaves: list[Tensor]
    ) -> None:
        if self._update is None and not self._batch.has_target:
            self._outputs[micro_batch] = output
            return
        reseed = functools.partial(self.randomness.enter, self._loss_place, micro_batch)
        try:
            loss, weight = self._loss.add(output, micro_batch, rows, reseed)
        except BaseException:
            self._blame("loss_fn", micro_batch)
            raise
        if loss.requires_grad and self._update is not None:
            self._saved[index, micro_batch] = [loss], leaves, self._loss.seed_for(loss, weight)

    def _blame(self, what: str, micro_batch: int) -> None:
        self._world.place = f"{self._when}, micro-batch {micro_batch}, {what}"
