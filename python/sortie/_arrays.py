"""Dtypes, and arrays of any library as NumPy's. NumPy has no bfloat16, so uint16 holds its bits."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sortie import _native
from sortie._errors import InputError

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "I64": np.dtype(np.int64),
    "BOOL": np.dtype(np.bool_),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
    "F64": np.dtype(np.float64),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(np.uint16),
}
BITS = DTYPES["BF16"]
_NAMES = {dtype.name: name for name, dtype in DTYPES.items() if dtype != BITS}
_NAMES["bfloat16"] = "BF16"


def dtype_name(dtype: Any) -> str:
    """The job format's name for a dtype that it, NumPy or PyTorch has named."""
    text = str(dtype).removeprefix("torch.")
    if text.upper() in DTYPES:
        return text.upper()
    if text not in _NAMES and not isinstance(dtype, str):
        try:
            text = np.dtype(dtype).name
        except TypeError:
            text = repr(dtype)
    if text not in _NAMES:
        raise InputError(f"Sortie has no dtype {text}. Use one of {', '.join(_NAMES)}.")
    return _NAMES[text]


def view_of(value: Any) -> tuple[Array, bool]:
    """A tensor as an array, and whether that holds the bits of bfloat16. Copies only off a GPU."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value), False
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    return _native.import_array(value)


def widen(bits: Array) -> Array:
    widened: Array = np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
    return widened


def _round_to_bits(values: Array) -> Array:
    words = values.astype(np.float32).view(np.uint32).astype(np.uint64)
    nearest_even = (words + 0x7FFF + ((words >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(BITS)


def convert(value: Any, dtype: np.dtype[Any]) -> Array:
    """Rounds floats to other floats, but changes no value otherwise. Raises InputError."""
    array, is_bits = view_of(value)
    if is_bits and dtype != BITS:
        array = widen(array)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in ("biuf" if dtype.kind == "f" or dtype == BITS else "biu"):
        wanted = "bfloat16" if dtype == BITS else dtype.name
        raise InputError(f"it holds {array.dtype}, and {wanted} is needed")
    if dtype == BITS:
        return _round_to_bits(array)
    converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"it holds values that do not fit in {dtype}")
    return converted


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """The same arrays give the same bytes, by which a checkpoint knows its data again."""
    _native.write_arrays(path, [(n, np.asarray(arrays[n], order="C")) for n in sorted(arrays)])


def read_arrays(files: Iterable[_native.ArrayFile]) -> dict[str, Array]:
    arrays = {name: file.read(name) for file in files for name in file.names()}
    return {name: widen(a) if a.dtype == BITS else a for name, a in arrays.items()}
