"""Where the tensors within one call of loss_fn come from.

A mean over labels needs the whole batch's count before the first backward. Every rank has the whole
target, so the operations that led from a micro-batch's target to its labels are run again on that.
loss_fn itself is not, as it may have side effects.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sortie.torch._trees import map_leaves, tensors_in

_SUMS = {Tensor.sum, torch.sum, Tensor.count_nonzero, torch.count_nonzero}
_SCALINGS = {"neg", "mul", "rmul", "add", "radd", "clamp", "clamp_min", "float", "to"}
_CURVES = {"sqrt", "rsqrt", "pow", "ipow", "square", "exp", "log", "log10", "log1p", "rdiv"}
_PARTINGS = {"unbind", "split", "chunk", "tensor_split", "select", "narrow", "index_select"}
_JOININGS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "view_as", "reshape_as"}
_PRODUCTS = {"matmul", "mm", "linear", "cdist"}
_RESHAPES = {Tensor.view, Tensor.reshape, torch.reshape}
_CASTS = {Tensor.to, Tensor.type_as}  # they take only a type from their other arguments


@dataclass
class _Operation:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    in_place: bool = False
    output: int | None = None  # of several


@dataclass
class Origin:
    # If it follows from the batch alone: how, or which of the batch's tensors it is.
    recipe: _Operation | int | None = None
    of_output: bool = False
    smooth: bool = False  # in the output, so that it would have a gradient in training
    one_row: bool = False
    summed: bool = False  # over the whole micro-batch
    parted: bool = False  # it may have only some of the rows
    pooled: bool = False  # one smooth number of all rows
    curved: bool = False  # in such a number or in pairs of rows: micro-batches do not add up
    selector: Tensor | None = None  # the mask that picked its rows
    means: frozenset[int] = frozenset()  # the numbers of those that went into it


_NOWHERE = Origin()


class Origins:
    def __init__(self, output: Any, sources: Sequence[Tensor], rows: int) -> None:
        self._rows = rows
        self._known: dict[int, tuple[Callable[[], Any], Origin]] = {}
        for tensor in tensors_in(output):
            self.set(tensor, Origin(of_output=True, smooth=tensor.is_floating_point()))
        for index, tensor in enumerate(sources):
            self.set(tensor, Origin(index))

    def of(self, value: Any) -> Origin:
        known = self._known.get(id(value))
        return known[1] if known is not None and known[0]() is value else _NOWHERE

    def set(self, value: Any, origin: Origin) -> None:
        reference = weakref.ref(value) if isinstance(value, Tensor) else lambda: value
        self._known[id(value)] = reference, origin

    def note(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> None:
        if function is Tensor.__setitem__:
            result = args[0]
        if function in (Tensor.item, Tensor.__int__, Tensor.__float__):
            return self.set(result, self.of(args[0]))
        results = list(tensors_in(result))
        if not results:
            return
        operands = list(tensors_in(args[0] if function in _CASTS else (args, kwargs)))
        origins = [self.of(operand) for operand in operands]
        of_output = any(one.of_output for one in origins)
        one_row = any(one.one_row for one in origins) or self._picks_a_row(function, args, kwargs)
        follows = not (of_output or one_row) and any(one.recipe is not None for one in origins)
        parted = any(one.parted for one in origins) or _parts_rows(function, args)
        curved = any(one.curved for one in origins) or _curves(function, origins)
        for index, tensor in enumerate(results):
            smooth = tensor.is_floating_point() and any(one.smooth for one in origins)
            origin = Origin(
                of_output=of_output,
                smooth=smooth,
                one_row=one_row,
                summed=tensor.ndim == 0 and _sums(function, kwargs, origins),
                parted=parted,
                pooled=smooth and not parted and tensor.ndim == 0 and self._pools(operands),
                curved=smooth
                and (curved or (not parted and self._pairs(function, operands, tensor))),
                selector=self._selector(function, args, operands, tensor),
                means=frozenset().union(*(one.means for one in origins)),
            )
            if follows:
                origin.recipe = self._recipe(function, args, kwargs, tensor)
                origin.recipe.output = None if tensor is result else index
            self.set(tensor, origin)

    def _pools(self, operands: list[Tensor]) -> bool:
        return any(self.of(one).pooled or (one.ndim and self.of(one).smooth) for one in operands)

    def _pairs(self, function: Any, operands: list[Tensor], result: Tensor) -> bool:
        """Whether two of the batch's tensors make a table of each row against each other."""
        table = result.shape[:2]
        if result.ndim < 2 or table[0] != table[1] or not table[0] or table[0] % self._rows:
            return False
        of_rows = [
            one
            for one in operands
            if self.of(one).of_output or self.of(one).recipe is not None
            if table[0] in one.shape and not isinstance(one, torch.nn.Parameter)
        ]
        if len(of_rows) < 2 or _name_of(function) in _JOININGS:
            return False
        if result.ndim == 2 and _name_of(function) in _PRODUCTS:
            return all(one.ndim == 2 for one in operands)
        return all(one.shape[:2] != table for one in operands)

    def _picks_a_row(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not args or not isinstance(self.of(args[0]).recipe, int):
            return False
        if function is Tensor.__getitem__:
            return isinstance(
                args[1][0] if isinstance(args[1], tuple) and args[1] else args[1], int
            )
        return function is Tensor.unbind and (*args[1:], kwargs.get("dim", 0))[0] == 0

    def _selector(
        self, function: Any, args: Sequence[Any], operands: list[Tensor], result: Tensor
    ) -> Tensor | None:
        picks = function in (Tensor.__getitem__, Tensor.masked_select) and len(args) == 2
        if picks and getattr(args[1], "dtype", None) is torch.bool:
            return args[1]
        for operand in operands:
            selector = self.of(operand).selector
            if selector is not None and operand.shape[:1] == result.shape[:1]:
                return selector
        return None

    def _recipe(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor
    ) -> _Operation:
        def recorded(value: Any) -> Any:
            origin = self.of(value) if isinstance(value, Tensor) else _NOWHERE
            return value if origin.recipe is None else origin

        if function in _RESHAPES and result.ndim > 0 and result.dtype == args[0].dtype:
            # The sizes that it was given are those of the micro-batch.
            return _Operation(torch.reshape, [recorded(args[0]), (-1, *result.shape[1:])], {})
        in_place = bool(args) and result is args[0]
        return _Operation(
            function, map_leaves(recorded, args), map_leaves(recorded, kwargs), in_place
        )


def replay(origin: Origin, sources: Sequence[Tensor]) -> Any:
    """What the tensor would be for other rows of the batch, or None if there is no telling."""
    done: dict[int, Any] = {}

    def value_of(one: Any) -> Any:
        if not isinstance(one, Origin):
            return one
        if not isinstance(recipe := one.recipe, _Operation):
            return None if recipe is None else sources[recipe]
        if id(one) not in done:
            args = list(map_leaves(value_of, recipe.args))
            if recipe.in_place:
                args[0] = args[0].clone()
            result = recipe.function(*args, **map_leaves(value_of, recipe.kwargs))
            result = args[0] if recipe.function is Tensor.__setitem__ else result
            done[id(one)] = result if recipe.output is None else result[recipe.output]
        return done[id(one)]

    try:
        return value_of(origin)
    except (RuntimeError, IndexError):  # an operand has the micro-batch's size
        return None


def _sums(function: Any, kwargs: Mapping[str, Any], operands: list[Origin]) -> bool:
    if function in _SUMS or kwargs.get("reduction") == "sum":
        return True
    return _name_of(function) in _SCALINGS and all(one.summed for one in operands)


def _parts_rows(function: Any, args: Sequence[Any]) -> bool:
    if function is not Tensor.__getitem__:
        return _name_of(function) in _PARTINGS
    first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    if isinstance(first, Tensor):
        return not first.ndim
    return isinstance(first, int) or (isinstance(first, slice) and first != slice(None))


def _curves(function: Any, operands: list[Origin]) -> bool:
    name, pooled = _name_of(function), [one.pooled for one in operands]
    if name in ("mul", "div"):
        return len(pooled) == 2 and pooled[1] and (pooled[0] or name == "div")
    return name in _CURVES and any(pooled)


def _name_of(function: Any) -> str:
    """The same for an operator, a method and its form that works in place."""
    return str(getattr(function, "__name__", "")).strip("_")
