"""A Pipeline's carrier: connecting it once the first batch has shown the shapes, and its rounds."""

import contextlib
import functools
import itertools
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sortie import _native
from sortie.torch._batch import Batch, Limit, Marks
from sortie.torch._checkpoints import Checkpoints
from sortie.torch._randomness import borrowed_generators
from sortie.torch._setup import Placement
from sortie.torch._stage import Stage
from sortie.torch._tally import SUMS, Tally
from sortie.torch._trees import on_cpu, put_together, take_apart
from sortie.torch._update import Update
from sortie.torch._world import World


class Runner:
    """Its methods are parts of a call of the World."""

    def __init__(
        self,
        world: World,
        placement: Placement,
        stage: Stage,
        update: Update,
        checkpoints: Checkpoints,
        max_shape: Sequence[int | None],
    ) -> None:
        self._world, self._number, self._outline = world, world.pipelines, placement.outline
        self._placement, self._stage, self._update = placement, stage, update
        self._checkpoints, self._max_shape, self._device = checkpoints, max_shape, placement.device
        self._carrier: _native.ChainRank
        self._stream: Any = None
        self._skipped = False
        self.limit: Limit | None = None  # once it is connected

    def run(self, batch: Batch, step: int, training: bool) -> tuple[_native.Outcome, Marks, Any]:
        """Also returns the marks that the ranks agree on, and the loss or else the outputs."""
        when = f"step {step}" if training else "eval()"
        stage = self._stage
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
            stage.randomness.round(step, training),
        ):
            limit = self.limit or self._connect(batch, when)
            with self._on_stream(), _own_casts():
                marks = self._world.size > 1 or self._checkpoints.enabled
                stage.begin_round(batch, when, self._update if training else None, marks)
                try:
                    outcome = self._carrier.run(stage, training, step, batch.rows or limit.first[0])
                    tally = Tally.of(outcome.sums)
                    if not tally.batches_agree:  # which may only mean that some left out a keyword
                        self._compare(batch, f"{when}'s")
                        if training:
                            stage.update(outcome, compared=True)
                finally:
                    outputs = stage.end_round()
        if problem := tally.problem(outcome.correction):
            raise self._world.refusal(f"in {when}, {problem}")
        return outcome, tally.marks, self._gather(outputs) if tally.with_outputs else outcome.loss

    def skip(self, batch: Batch) -> None:
        """The first batch sets the limit, even if a checkpoint has its results."""
        if not self._skipped:
            self._max_shape, self._skipped = self._learn_limit(batch).most, True

    def record(self, step: int, loss: float, norm: float) -> None:
        if self._world.rank == 0 and self._outline.out:
            rate = self._update.optimizer.param_groups[0].get("lr")
            self._carrier.record(step, loss, norm, None if rate is None else float(rate))

    def _gather(self, own: list[Any]) -> Any:
        """The outputs of all micro-batches as one, in the order of the batch's rows."""
        by_rank = self._world.all_gather([on_cpu(take_apart(output)) for output in own])
        ranks = sorted(range(self._world.size), key=self._placement.places.__getitem__)
        skeletons, columns = zip(*(part for rank in ranks for part in by_rank[rank]), strict=True)
        joined = [
            (torch.cat if pieces[0].ndim else torch.stack)(pieces).to(self._device)
            for pieces in zip(*columns, strict=True)
        ]
        return put_together(skeletons[0], iter(joined))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        self._world.close_carriers([self._number])

    def _connect(self, batch: Batch, when: str) -> Limit:
        limit = self._learn_limit(batch)
        autocast = torch.is_autocast_enabled(self._device.type)
        # A resumed run has this pass in another step, so it must not use up any numbers.
        with _own_casts(), borrowed_generators():
            layouts = self._stage.probe(batch, when)
        own = [
            (chunk, one.size, limit.room_for(one, self._placement, autocast))
            for chunk, one in layouts.items()
        ]
        sizes, rooms = ([0] * (len(self._placement.chunks) - 1) for _ in range(2))
        for chunk, size, room in itertools.chain(*self._world.all_gather(own)):
            sizes[chunk], rooms[chunk] = max(sizes[chunk], size), max(rooms[chunk], room)
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()  # the carrier cannot use what the probe has left there
        self._carrier = carrier = self._world.native.connect(
            self._outline,
            limit.most[0],
            rooms,
            rooms != sizes,
            self._update.sizes,
            SUMS,
            self._update.clip_norm,
            self._checkpoints.store,
            self._checkpoints.resumed_step,
        )
        finish = functools.partial(
            _finish, carrier, self._update, self._checkpoints, self._outline.quiet
        )
        self._world.carriers[self._number] = weakref.ref(self), finish
        self._checkpoints.connect(carrier)
        if carrier.warning is not None and self._world.rank == 0:
            warnings.warn(carrier.warning, stacklevel=4)
        arena, totals, gradients = carrier.memory(self._device.index if on_gpu else None)
        self._stage.connect(arena, totals, carrier.places, rooms)
        self._update.connect(gradients)
        if on_gpu:
            self._stream = torch.cuda.ExternalStream(carrier.stream, self._device)
        self.limit = limit
        return limit

    def _compare(self, batch: Batch, whose: str) -> None:
        seen: dict[str, tuple[int, list[str]]] = {}
        for rank, digests in enumerate(self._world.all_gather(batch.digests)):
            for name, digest in digests.items():
                other, expected = seen.setdefault(name, (rank, digest))
                if digest != expected:
                    raise self._world.refusal(
                        f"ranks {other} and {rank} differ in {whose} {name}. Give every rank the "
                        "same global batch: the Pipeline shares it out among the replicas. Use no "
                        "DistributedSampler, seed what is random, and draw alike on all ranks."
                    )

    def _learn_limit(self, batch: Batch) -> Limit:
        world = self._world
        if world.size > 1:
            self._compare(batch, "the first batch's")
        shape = next(shape for shape in world.all_gather(batch.shape) if shape is not None)
        if shape[0] == 0:
            raise world.refusal("the first batch has no rows, so it cannot show the shapes.")
        limit = Limit(shape, self._max_shape)
        if problem := limit.problem_with(shape):
            raise world.refusal(problem)
        return limit

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """The layers compute on the stream that the carrier orders its transfers against."""
        if self._stream is None:
            yield
            return
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        with torch.cuda.stream(self._stream):
            yield
        callers.wait_stream(self._stream)


def _finish(
    carrier: _native.ChainRank, update: Update, checkpoints: Checkpoints, quiet: bool
) -> None:
    """Outside the Runner, as it may outlast that."""
    try:
        checkpoints.conclude()  # first, as the copies of the gradients may not fit
    finally:
        update.disconnect()
    if (summary := carrier.finish()) and not quiet:
        print(summary, file=sys.stderr)


@contextlib.contextmanager
def _own_casts() -> Iterator[None]:
    """Autocast keeps its copies of the weights until its block ends, even across an update."""
    torch.clear_autocast_cache()
    yield
    torch.clear_autocast_cache()
