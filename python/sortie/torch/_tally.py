"""What the ranks add up as a round ends. It costs no message beyond the carrier's totals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sortie.torch._batch import PARTS, Marks

_FIRST_LOSS, _PER_LOSS = 4, 4  # as in base/totals.h


class Tally(NamedTuple):
    # A device computes the first six.
    squared_norm: float = 0
    counted_sum: float = 0  # of the losses that came with a count
    counted: float = 0
    rows_sum: float = 0  # of those that are means over rows
    layer_labels: float = 0  # that the last layer has averaged over by itself
    layer_squares: float = 0  # each micro-batch's number of those, squared, over its rows
    rows: float = 0
    divisor: float = 0  # by which backward has divided the loss's sum
    # Each is a number of ranks.
    with_counts: float = 0
    with_outputs: float = 0
    with_hooks: float = 0
    stopping: float = 0
    checkpoint_due: float = 0
    # For each part of the batch: the ranks that have it, their marks' sum, and that of the squares.
    moments: Sequence[float] = ()

    @staticmethod
    def of(sums: Sequence[float]) -> "Tally":
        return Tally._make([*sums[:_SCALARS], sums[_SCALARS:SUMS]])

    def write(self, totals: Tensor, on_device: Sequence[Tensor | None]) -> None:
        """`on_device` is added to the first fields, without waiting for the device."""
        pairs = totals[_FIRST_LOSS:].view(-1, _PER_LOSS)[:, :2]
        values = totals.new_tensor([*self[:_SCALARS], *self.moments], device="cpu")
        pairs.copy_(values.view(-1, 2), non_blocking=True)
        for index, value in enumerate(on_device):
            if value is not None:
                pairs[divmod(index, 2)].add_(value)

    @property
    def total_count(self) -> float:
        return self.counted if self.with_counts else self.rows

    @property
    def correction(self) -> float:
        """What turns backward's gradients into those of the loss."""
        return self.divisor / self.total_count if self.total_count else 1.0

    @property
    def loss(self) -> float:
        total = self.counted_sum + self.rows_sum
        if self.total_count == 0:
            return 0.0 if math.isfinite(total) else total
        return total / self.total_count

    @property
    def grad_norm(self) -> float:
        return math.sqrt(self.squared_norm) * self.correction

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def batches_agree(self) -> bool:
        """Numbers are equal if their variance is 0. Marks are small enough for this to be exact."""
        return all(ranks * squares == total * total for ranks, total, squares in self._parts())

    @property
    def marks(self) -> Marks:
        """Those that the ranks agree on."""
        return tuple(
            int(total / ranks) if ranks and ranks * squares == total * total else None
            for ranks, total, squares in self._parts()
        )

    @property
    def problem(self) -> str | None:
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
        if self.with_hooks and not math.isclose(self.correction, 1, rel_tol=1e-5):
            return (
                "the loss's count does not follow from the target and the keywords, so backward "
                f"cannot know it, and gradient hooks saw {1 / self.correction:g} times the true "
                "gradients. Have loss_fn count in its target or a keyword, or remove the hooks."
            )
        return None

    def _parts(self) -> list[Sequence[float]]:
        return [self.moments[first : first + 3] for first in range(0, len(self.moments), 3)]


def moments_of(marks: Marks) -> list[float]:
    return [0 if mark is None else mark**power for mark in marks for power in range(3)]


_SCALARS = len(Tally._fields) - 1
SUMS = _SCALARS + 3 * len(PARTS)  # an even number, as the totals hold pairs
