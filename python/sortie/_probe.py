"""Finds the types of a Python task's outputs before the job is planned."""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sortie._arrays import BITS, DTYPES, Array, convert, view_of
from sortie._calls import TaskError, arguments_for, refuse_writes, several
from sortie._errors import InputError
from sortie._operator import Operator, TensorType, current
from sortie._pickling import dumps

BATCH = -1
_ROWS = (2, 3)  # two sizes tell the batch from an axis that only happens to be as long
_STATE_THEM = "State them with sortie.Operator(function, returns=sortie.TensorType(dtype, shape))."
_CONVERT_THEM = (
    "It gets NumPy arrays. For PyTorch's tensors, use "
    "sortie.Operator(function, convert=torch.from_dlpack)."
)


def output_types(
    op: Operator, inputs: Sequence[TensorType], attributes: Mapping[str, Any]
) -> list[TensorType]:
    if op.returns is not None:
        stated = op.returns(*inputs, **attributes) if callable(op.returns) else op.returns
        types = [stated] if isinstance(stated, TensorType) else list(stated)
        if not all(isinstance(item, TensorType) for item in types):
            raise TaskError(
                f"`returns` must be one sortie.TensorType or a list, not {stated!r:.80}"
            )
        return types
    if not inputs:
        raise TaskError(
            f"a source's output types are not probed, as that could lose rows. {_STATE_THEM}"
        )
    try:
        pickled = dumps(op.function)
    except Exception as error:  # a __reduce__ may raise anything
        raise TaskError(
            f"it cannot be copied ({error}), so its output types cannot be probed. {_STATE_THEM}"
        ) from None
    first, second = (_call(op, pickle.loads(pickled), inputs, attributes, rows) for rows in _ROWS)
    if len(first) != len(second):
        raise TaskError(f"the number of its outputs depends on the rows. {_STATE_THEM}")
    return [_join(a, b, op.changes_rows) for a, b in zip(first, second, strict=True)]


def _sample(kind: TensorType, rows: int) -> Array:
    """Floats that can be divided by, and integers that are valid as indices."""
    shape = [rows if size == BATCH else size for size in kind.shape]
    dtype = DTYPES[kind.dtype]
    sample = convert(np.full(shape, dtype.kind == "f" or dtype == BITS), dtype)
    sample.flags.writeable = False
    return sample


def _call(
    op: Operator,
    function: Any,
    inputs: Sequence[TensorType],
    attributes: Mapping[str, Any],
    rows: int,
) -> list[TensorType]:
    outer, current.call = current.call, (0, 0, rows, 0)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)
            samples = arguments_for(op, [_sample(kind, rows) for kind in inputs])
            returned = function(*samples, **attributes)
    except Exception as error:
        wants_tensors = op.convert is None and "numpy.ndarray" in str(error)
        raise TaskError(
            f"probing its output types, with made-up inputs, raised {error!r:.200}. "
            f"{_CONVERT_THEM if wants_tensors else _STATE_THEM}"
        ) from error
    finally:
        current.call = outer
    refuse_writes(op, samples)
    if returned is None:
        raise TaskError("it returned None. If it is a sink, give its op outputs=0.")
    types = []
    for value in several(returned):
        array, is_bits = view_of(value)
        try:
            types.append(TensorType("BF16" if is_bits else array.dtype, array.shape))
        except InputError as error:
            raise TaskError(f"it returned a {type(value).__name__}, and {error}") from None
    return types


def _join(first: TensorType, second: TensorType, changes_rows: bool) -> TensorType:
    has_rows = (first.shape[:1], second.shape[:1]) == ((_ROWS[0],), (_ROWS[1],))
    if first.shape and (has_rows or changes_rows):
        first, second = (TensorType(t.dtype, (BATCH, *t.shape[1:])) for t in (first, second))
    if first != second:
        raise TaskError(
            f"it returned {first.dtype} {list(first.shape)} for {_ROWS[0]} rows, and "
            f"{second.dtype} {list(second.shape)} for {_ROWS[1]}. Only the first axis may vary, "
            "and it must be that of the inputs unless the Operator has changes_rows=True."
        )
    return first
