"""One call of a Python task: views go in, and what comes out goes to its planned memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sortie import _native
from sortie._arrays import Array, convert
from sortie._errors import InputError
from sortie._operator import Operator


class TaskError(Exception):
    """A task broke a rule. Its own traceback would show only Sortie's code."""


def arguments_for(op: Operator, arrays: Sequence[Array]) -> Sequence[Any]:
    if op.convert is None:
        return arrays
    return [op.convert(_native.export_array(array)) for array in arrays]


def refuse_writes(op: Operator, arguments: Iterable[Any]) -> None:
    if op.convert is not None and any(map(_was_written, arguments)):
        raise TaskError("it writes to an input, which other ops may read. Let it work on a copy.")


def _was_written(tensor: Any) -> bool:
    """PyTorch has no read-only tensors, but counts the writes to each, outside inference mode."""
    return hasattr(tensor, "is_inference") and not tensor.is_inference() and tensor._version > 0


def several(returned: Any) -> Sequence[Any]:
    """A list is one tensor's values, unless it holds tensors."""
    if isinstance(returned, tuple):
        return returned
    if isinstance(returned, list) and any(
        item is None or hasattr(item, "__dlpack__") for item in returned
    ):
        return returned
    return (returned,)


def forward(
    op: Operator,
    inputs: Sequence[Array],
    slots: Sequence[Array],
    attributes: Mapping[str, Any],
    rows: int,
    have_rows: Sequence[bool],
) -> int | None:
    """Returns the rows that it emitted, or None at the end of a source's stream."""
    arguments = arguments_for(op, inputs) if inputs else (rows,)
    out = None
    if op.in_place and slots:
        outs = arguments_for(op, slots)
        out = outs[0] if len(outs) == 1 else tuple(outs)
        attributes = {**attributes, "out": out}
    try:
        returned = op.function(*arguments, **attributes)
    except StopIteration:
        if inputs:
            raise
        return None
    refuse_writes(op, arguments)
    if not slots or (op.in_place and (returned is None or returned is out)):
        return rows
    if returned is None:
        if inputs:
            raise TaskError("it returned None, and no tensor.")
        return None

    values = _expect(returned, len(slots), "output")
    arrays = [_as_slot(value, slot, "output", i) for i, (value, slot) in _pairs(values, slots)]
    if op.changes_rows or not inputs:
        counts = (len(a) for a, has in zip(arrays, have_rows, strict=True) if has and a.ndim)
        if (emitted := next(counts, rows)) > rows:
            raise TaskError(f"it returned {emitted} rows, and has room for {rows}.")
        rows = emitted
        slots = [slot[:rows] if has else slot for slot, has in zip(slots, have_rows, strict=True)]
    for index, (array, slot) in _pairs(arrays, slots):
        _store(array, slot, "output", index)
    return rows


def backward(
    op: Operator,
    tensors: Sequence[Sequence[Array]],
    slots: Sequence[Array],
    attributes: Mapping[str, Any],
) -> None:
    """`tensors` are the inputs, the outputs and the outputs' gradients. The slots start as 0."""
    assert op.gradient is not None
    groups = [tuple(arguments_for(op, group)) for group in tensors]
    returned = op.gradient(*groups, **attributes)
    refuse_writes(op, (tensor for group in groups for tensor in group))
    if returned is None:
        raise TaskError("its gradient function returned None, and no tensor.")
    for index, (value, slot) in _pairs(_expect(returned, len(slots), "gradient"), slots):
        if value is not None:
            _store(_as_slot(value, slot, "gradient", index), slot, "gradient", index)


def _pairs(values: Sequence[Any], slots: Sequence[Array]) -> "enumerate[tuple[Any, Array]]":
    return enumerate(zip(values, slots, strict=True))


def _expect(returned: Any, count: int, what: str) -> Sequence[Any]:
    values = several(returned)
    if len(values) != count:
        raise TaskError(f"it returned {len(values)} {what}s instead of {count}.")
    return values


def _as_slot(value: Any, slot: Array, what: str, index: int) -> Array:
    try:
        return convert(value, slot.dtype)
    except InputError as error:
        raise TaskError(f"{what} {index} has the wrong dtype: {error}.") from None


def _store(array: Array, slot: Array, what: str, index: int) -> None:
    if array.shape != slot.shape:
        hint = ""
        if what == "output" and array.shape[1:] == slot.shape[1:] and array.size < slot.size:
            hint = " To drop rows, use sortie.Operator(function, changes_rows=True)."
        found, planned = list(array.shape), list(slot.shape)
        raise TaskError(f"{what} {index} has shape {found}, but {planned} is planned.{hint}")
    np.copyto(slot, array)  # which does nothing if they are the same memory
