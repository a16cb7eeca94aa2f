"""What the ranks add up as a round ends. It costs no message beyond the carrier's totals."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sortie.torch._batch import PARTS, Marks


class Tally(NamedTuple):
    """Until it is written, a field may be a tensor on the device."""

    # The carrier judges the round by these seven, which ChainSizes::sums describes.
    squared_norm: Any = 0
    counted_sum: Any = 0
    counted: Any = 0
    rows_sum: Any = 0
    rows: float = 0
    divisor: float = 0
    with_counts: float = 0
    # The rest shows what a script has done wrong.
    layer_labels: Any = 0  # that the last layer has averaged over by itself
    layer_squares: Any = 0  # each micro-batch's number of those, squared, over its rows
    with_outputs: float = 0  # ranks
    with_hooks: float = 0
    # For each part of the batch: the ranks that have it, their marks' sum, and that of the squares.
    moments: Sequence[float] = ()

    @staticmethod
    def of(sums: Sequence[float]) -> "Tally":
        return Tally._make([*sums[:_SCALARS], sums[_SCALARS:]])

    def write(self, totals: Tensor, places: Sequence[int]) -> None:
        """Does not wait for the device."""
        values = dict(zip(places, [*self[:_SCALARS], *self.moments], strict=True))
        on_device = {place: one for place, one in values.items() if isinstance(one, Tensor)}
        known = [0 if place in on_device else values.get(place, 0) for place in range(len(totals))]
        totals.copy_(totals.new_tensor(known, device="cpu"), non_blocking=True)
        for place, value in on_device.items():
            totals[place].add_(value)

    @property
    def marks(self) -> Marks:
        """Those that the ranks agree on, whose variance is 0. Marks are small, so that is exact."""
        return tuple(
            int(total / ranks) if ranks and ranks * squares == total * total else None
            for ranks, total, squares in (self.moments[at : at + 3] for at in _PARTS)
        )

    @property
    def batches_agree(self) -> bool:
        return self.marks.count(None) == self.moments[::3].count(0)

    def problem(self, correction: float) -> str | None:
        if self.with_counts and abs(self.rows_sum) > 0:
            return (
                "loss_fn returned a mean over rows for some micro-batches, and a mean over labels "
                "for others. Return (sum, count) for all."
            )
        # By Cauchy and Schwarz, these are equal only if all micro-batches have as many to a row.
        if not math.isclose(self.layer_labels**2, self.layer_squares * self.rows, rel_tol=1e-9):
            return (
                "a layer takes the mean of a loss over labels, whose number differs between "
                "micro-batches. Compute that loss in loss_fn, or have it return (sum, count)."
            )
        if self.with_hooks and not math.isclose(correction, 1, rel_tol=1e-5):
            return (
                "the loss's count does not follow from the target and the keywords, so backward "
                f"cannot know it, and gradient hooks saw {1 / correction:g} times the true "
                "gradients. Have loss_fn count in its target or a keyword, or remove the hooks."
            )
        return None


def moments_of(marks: Marks) -> list[float]:
    return [0 if mark is None else mark**power for mark in marks for power in range(3)]


_SCALARS = len(Tally._fields) - 1
_PARTS = range(0, 3 * len(PARTS), 3)
SUMS = _SCALARS + _PARTS.stop
