"""Means within loss_fn whose count is not that of the rows, as when labels are ignored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sortie.torch._origins import Origin, Origins
from sortie.torch._trees import tensors_in

_OF_CLASSES = {F.cross_entropy, F.nll_loss, getattr(F, "linear_cross_entropy", None)}
_WEIGHTED = {F.mse_loss, F.l1_loss}
_MEAN_REDUCTION = 1  # as autograd has it
_REVEALING = {
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item"),
    *("tolist", "numpy", "equal", "allclose", "nonzero", "argwhere", "where", "masked_select"),
    "unique",
}
_MEANS = {Tensor.mean, torch.mean}
_DIVISIONS = {Tensor.div, Tensor.__truediv__, Tensor.true_divide, torch.div, torch.true_divide}
_IN_PLACE_DIVISIONS = {Tensor.div_, Tensor.__itruediv__}


class _Count(int):
    """Unlike a small int, it is not the same object as every constant of its value."""


@dataclass
class Mean:
    total: Tensor
    basis: Tensor  # what is counted: labels, weights, a mask, or a count already
    count_in: Callable[[Tensor], Tensor]
    by_hand: bool = False  # its count may be clamped, so those of the micro-batches need not add up
    plain: bool = False  # of labels that each count 1, unless they are ignored
    # The rest is filled in as it is met.
    origin: Origin | None = None  # of the basis
    count: Tensor | None = None
    result: Origin | None = None  # of what loss_fn got. A change in place gives that another


class Means(TorchFunctionMode):
    """Watches one call of loss_fn. `stand_in` gives the value that it gets for each such mean."""

    def __init__(self, origins: Origins, stand_in: Callable[[int, Mean], Tensor] | None) -> None:
        super().__init__()
        self.origins, self._stand_in = origins, stand_in
        self.found: list[Mean] = []
        self.stock_sum: Origin | None = None
        self._numbers: dict[int, tuple[float, Tensor]] = {}  # by id: a count, and its tensor
        self.may_branch = False  # on its tensors' values, so that another call may have other means

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._stand_in is not None and (mean := self._split(function, args, kwargs)):
            number = len(self.found)
            self.found.append(mean)
            mean.origin, mean.count = self.origins.of(mean.basis), mean.count_in(mean.basis)
            value, first = self._stand_in(number, mean), self.origins.of(args[0])
            if function in _IN_PLACE_DIVISIONS:
                value = args[0].copy_(value)
            mean.result = Origin(
                of_output=True,
                smooth=True,
                parted=first.parted,
                pooled=not first.parted,
                curved=first.curved,
                means=first.means | {number},
            )
            self.origins.set(value, mean.result)
            return value
        result = function(*args, **kwargs)
        if function in (Tensor.item, Tensor.__float__) and self.origins.of(args[0]).summed:
            result = _Count(result) if type(result) is int else result
            self._numbers[id(result)] = result, args[0]
        self.may_branch |= _reveals_values(function, args)
        self.origins.note(function, args, kwargs, result)
        if kwargs.get("reduction") == "sum" and isinstance(result, Tensor):
            self.stock_sum = self.origins.of(result)
        return result

    def _split(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mean | None:
        if not args or not isinstance(args[0], Tensor):
            return None
        origin = self.origins.of(args[0])
        legacy = kwargs.get("size_average") is not False and kwargs.get("reduce") is not False
        averages = kwargs.get("reduction") in ("mean", "batchmean") and legacy
        weight = kwargs.get("weight")
        mean = None
        if averages and function in _OF_CLASSES and not args[-1].is_floating_point():
            mean = Mean(
                _sum_of(function, args, kwargs),
                args[-1],
                _label_counter(kwargs),
                plain=weight is None,
            )
        elif averages and function in _WEIGHTED and weight is not None:
            mean = Mean(_sum_of(function, args, kwargs), weight, _total)
        elif not origin.smooth:  # a metric, perhaps
            return None
        elif self._is_of_batch(origin.selector) and (averages or function in _MEANS):
            value, rows = function(*args, **kwargs), len(args[0])
            if value.ndim == 0:
                assert origin.selector is not None
                mean = Mean(value * rows if rows else args[0].sum(), origin.selector, _total)
        elif function in _DIVISIONS | _IN_PLACE_DIVISIONS and len(args) == 2 and not kwargs:
            _, count = self._numbers.get(id(args[1]), (None, args[1]))
            if origin.summed and self._is_of_batch(count) and self._is_count(count):
                mean = Mean(args[0].clone(), count, _total, by_hand=True)
        return None if mean is None or self.origins.of(mean.basis).one_row else mean

    def _is_count(self, value: Tensor) -> bool:
        origin = self.origins.of(value)
        return origin.summed and not origin.pooled

    def _is_of_batch(self, value: Any) -> bool:
        origin = self.origins.of(value)
        return isinstance(value, Tensor) and (origin.of_output or origin.recipe is not None)


def labels_averaged_in(output: Any) -> Tensor | None:
    """Their count, if the last layer's output has a stock mean over labels."""
    nodes = [one.grad_fn for one in tensors_in(output) if one.ndim == 0 and one.grad_fn is not None]
    for _ in range(4 if nodes else 0):  # through a few terms and factors
        for node in nodes:
            if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN_REDUCTION:
                return node._saved_total_weight.detach().double()
        nodes = [below for node in nodes for below, _ in node.next_functions if below is not None]
    return None


def _reveals_values(function: Any, args: Sequence[Any]) -> bool:
    """To Python: as they are, or in the shape of the result."""
    if function is Tensor.__getitem__:
        return next(tensors_in(args[1]), None) is not None
    return getattr(function, "__name__", "") in _REVEALING


def _sum_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    settings = {name: one for name, one in kwargs.items() if name not in ("size_average", "reduce")}
    if args[0].element_size() < 4:  # a sum could overflow
        return function(*args, **{**settings, "reduction": "none"}).sum(dtype=torch.float32)
    return function(*args, **{**settings, "reduction": "sum"})


def _label_counter(kwargs: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
    weight, ignored = kwargs.get("weight"), kwargs.get("ignore_index")

    def count_in(labels: Tensor) -> Tensor:
        kept = labels.long() != (-100 if ignored is None else ignored)
        if weight is None:
            return _total(kept)
        return _total(weight.to(labels.device)[labels.long() * kept] * kept)

    return count_in


def _total(tensor: Tensor) -> Tensor:
    return tensor.detach().sum(dtype=torch.float64)
