"""The loss of each micro-batch, as its share of the whole batch's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sortie._errors import InputError
from sortie.torch._batch import Batch
from sortie.torch._layers import Callee
from sortie.torch._means import Mean, Means, labels_averaged_in
from sortie.torch._origins import Origin, Origins, replay
from sortie.torch._setup import Placement
from sortie.torch._world import World

_DIVISOR = "the divisor"


@dataclass
class _Forecast:
    """Of a mean's count, from the batch."""

    whole: float
    own: float  # of this replica
    even: bool  # every label counts 1, so it is a mean over rows
    counts: list[Tensor] = field(default_factory=list)  # that have come since


class Loss:
    """Made for one round, on a rank with the last layer.

    Backward starts from a micro-batch's sum over a divisor: the whole batch's count, as far as that
    can be foreseen. The update corrects what is left, so only hooks depend on the forecast.
    """

    def __init__(
        self, function: "LossFunction", batch: Batch, world: World, placement: Placement
    ) -> None:
        self._function, self._batch = function, batch
        self._world, self._placement = world, placement
        self._watching = True
        self._first = True
        self._forecasts: dict[int, _Forecast | None] = {}
        self._unforeseen: list[Tensor] = []  # by how much each such count is off that of the rows
        self._seeds: dict[tuple[int, torch.dtype], Tensor] = {}
        self._guess = 1.0
        self._divisor: float | None = None
        self._layer_labels: list[tuple[Tensor, int]] = []  # each count with its rows
        self._counted: list[tuple[Tensor, Any]] = []  # each sum with its count
        self._of_rows: list[tuple[Tensor, int]] = []  # each mean with its rows

    def add(
        self, output: Any, micro_batch: int, rows: int, reseed: Callable[[], None]
    ) -> tuple[Tensor, int]:
        """Returns a loss, and what it is multiplied by in the sum."""
        function, batch = self._function, self._batch
        target, keywords = batch.targets[micro_batch], batch.keywords_for(function, micro_batch)
        if (labels := labels_averaged_in(output)) is not None:
            self._layer_labels.append((labels, rows))
        reseed()
        if not self._watching:
            return self._keep(function.function(output, target, **keywords), rows)
        watch, result = self._call_watched(output, target, keywords, micro_batch, rows)
        if isinstance(result, tuple | list):
            function.counts_itself = True
            if watch.found:  # it should have got their plain values
                reseed()
                watch, result = self._call_watched(output, target, keywords, micro_batch, rows)
        elif watch.origins.of(result) is watch.stock_sum:
            raise InputError(
                'loss_fn has reduction="sum", but must return a mean, or (sum, count).'
            )
        elif watch.origins.of(result).curved and batch.is_cut:
            raise InputError(
                "loss_fn sets the rows against each other, or takes a root, a ratio or the like of "
                "a mean over them, and a micro-batch has only some. Compute it for each row, or "
                "use one micro-batch and one replica. To accept a loss for each micro-batch, "
                "return (loss * rows, rows)."
            )
        origin = None
        if isinstance(result, tuple | list):
            origin = watch.origins.of(result[-1]) if result else None
        elif sole := self._review(watch, result):
            result = sole.total, sole.count
        kept = self._keep(result, rows)
        if self._first:
            self._guess = self._foresee(origin, watch, result, rows)
            uneven = not all(one and one.even for one in self._forecasts.values())
            self._watching = not function.counts_itself and (uneven or watch.may_branch)
            self._first = False
        return kept

    def seed_for(self, loss: Tensor, weight: int) -> Tensor:
        seed = self._seeds.get((weight, loss.dtype))
        if seed is None:
            seed = self._seeds[weight, loss.dtype] = torch.full_like(loss, weight / self.divisor())
        return seed

    def divisor(self) -> float:
        """Replicas add their gradients, so all take the first one's. Each must ask in a step."""
        if self._divisor is None:
            placement, line = self._placement, self._world.native
            first, *others = (
                placement.rank_of(placement.stage, replica) for replica in range(placement.replicas)
            )
            if placement.replica == 0:
                self._divisor = self._guess if 0 < self._guess < math.inf else 1.0
                for rank in others:
                    line.post(rank, _DIVISOR, self._divisor.hex().encode())
            else:
                self._divisor = float.fromhex(line.collect(first, _DIVISOR).decode())
        return self._divisor

    def check_counts(self) -> None:
        met = [one for one in self._forecasts.values() if one is not None and one.counts]
        as_foreseen = all(
            math.isclose(float(torch.stack(one.counts).sum()), one.own, rel_tol=1e-5) for one in met
        )
        if not as_foreseen or (self._unforeseen and torch.stack(self._unforeseen).any()):
            raise InputError(
                "loss_fn computes further with a mean whose count differs between micro-batches, "
                "and does not follow from the target and the keywords alone. Return (sum, count)."
            )

    def _call_watched(
        self, output: Any, target: Any, keywords: dict[str, Any], micro_batch: int, rows: int
    ) -> tuple[Means, Any]:
        def stand_in(number: int, mean: Mean) -> Tensor:
            """A mean over rows with the same part in the batch's loss."""
            assert mean.count is not None
            if number not in self._forecasts:
                self._forecasts[number] = self._forecast(mean, rows)
            forecast = self._forecasts[number]
            if forecast is None or (rows == self._batch.rows and mean.by_hand):
                return mean.total / (
                    mean.basis if mean.by_hand else mean.count.to(mean.total.dtype)
                )
            share = forecast.whole * rows / (self._batch.rows or rows)
            return mean.total * (1 / share if share else 0)

        function = self._function
        origins = Origins(output, self._batch.sources(function, micro_batch), rows)
        watch = Means(origins, None if function.counts_itself else stand_in)
        with torch.compiler.set_stance("force_eager"), watch:
            return watch, function.function(output, target, **keywords)

    def _forecast(self, mean: Mean, rows: int) -> _Forecast | None:
        assert mean.origin is not None
        assert mean.count is not None
        if rows == self._batch.rows:
            return _Forecast(float(mean.count), float(mean.count), even=False)
        bases = [replay(mean.origin, one) for one in self._batch.whole_and_own(self._function)]
        if any(basis is None for basis in bases):
            return None
        whole, own = (float(mean.count_in(basis)) for basis in bases)
        return _Forecast(whole, own, even=mean.plain and 0 < whole == bases[0].numel())

    def _review(self, watch: Means, loss: Any) -> Mean | None:
        """Returns the mean that is the whole loss, if one is. Notes the others' counts."""
        origin = watch.origins.of(loss)
        for number in origin.means:
            mean, forecast = watch.found[number], self._forecasts[number]
            assert mean.count is not None
            smooth = watch.origins.of(mean.basis).smooth
            if forecast is not None and forecast.even:
                continue
            if mean.result is origin and not (mean.by_hand and (forecast or smooth)):
                return mean
            if forecast is None:
                self._unforeseen.append(mean.count - (0 if mean.by_hand else mean.basis.numel()))
            elif not mean.by_hand:
                forecast.counts.append(mean.count)
        return None

    def _foresee(self, origin: Origin | None, watch: Means, result: Any, rows: int) -> float:
        """The whole batch's count, from its first micro-batch."""
        all_rows = self._batch.rows or rows
        if not self._counted:
            return float(all_rows)
        for number, mean in enumerate(watch.found):
            if mean.count is result[1] and (forecast := self._forecasts[number]):
                return forecast.whole
        if origin is not None and rows < all_rows:
            count = replay(origin, self._batch.whole_and_own(self._function)[0])
            if count is not None and count.numel() == 1:
                return float(count)
        return float(self._counted[0][1]) * all_rows / rows

    def _keep(self, result: Any, rows: int) -> tuple[Tensor, int]:
        if isinstance(result, tuple | list):
            total, count = _sum_and_count(result)
            self._counted.append((total.detach(), count))
            return total, 1
        mean = _as_scalar(result)
        self._of_rows.append((mean.detach(), rows))
        return mean, rows

    def sums(self, device: torch.device) -> dict[str, Any]:
        """Fields of the Tally."""
        sums: dict[str, Any] = {"with_counts": bool(self._counted)}
        if self._counted:
            totals, counts = zip(*self._counted, strict=True)
            sums["counted_sum"] = torch.stack(totals).double().sum()
            plain = sum(count for count in counts if not isinstance(count, Tensor))
            tensors = [count.to(device) for count in counts if isinstance(count, Tensor)]
            sums["counted"] = (torch.stack(tensors).double().sum() if tensors else 0) + plain
        if self._of_rows:
            means, rows = zip(*self._of_rows, strict=True)
            # Made on the host and copied without waiting, so that a GPU's queue does not run dry.
            factors = torch.tensor(rows, dtype=torch.float64, device="cpu")
            total = torch.stack(means).double().dot(factors.to(device, non_blocking=True))
            sums.update(rows_sum=total, rows=sum(rows))
        if (labels := self._layer_labels) and not self._counted:
            sums["layer_labels"] = torch.stack([count for count, _ in labels]).sum()
            sums["layer_squares"] = torch.stack([count**2 / rows for count, rows in labels]).sum()
        return sums


class LossFunction(Callee):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__("loss_fn", function, given=2)
        self.counts_itself = False  # it has returned (sum, count)


def _sum_and_count(result: Sequence[Any]) -> tuple[Tensor, Any]:
    if len(result) != 2:
        raise TypeError(f"loss_fn returned {len(result)} values. Return a mean, or (sum, count).")
    total, count = result
    return _as_scalar(total), count.detach().reshape(()) if isinstance(count, Tensor) else count


def _as_scalar(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.ndim == 0 and loss.element_size() >= 4:
        return loss
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
    found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__qualname__
    raise TypeError(
        f"loss_fn returned a loss of {found}. Return a tensor with one number: a mean, or the "
        "first of (sum, count)."
    )
