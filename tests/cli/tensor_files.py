"""Safetensors files as NumPy arrays, written and read without Sortie's own code."""

import json
from pathlib import Path

import numpy as np

DTYPES = {
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "I64": np.dtype("<i8"),
    "BOOL": np.dtype("?"),
}


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        values = np.frombuffer(raw[start + begin : start + end], DTYPES[entry["dtype"]])
        tensors[name] = values.reshape(entry["shape"]).copy()
    return tensors


def write_tensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict | None = None) -> None:
    names = {dtype: name for name, dtype in DTYPES.items()}
    header, body = {"__metadata__": metadata} if metadata else {}, b""
    for name, values in tensors.items():
        offsets = [len(body), len(body) + values.nbytes]
        header[name] = {
            "dtype": names[values.dtype],
            "shape": values.shape,
            "data_offsets": offsets,
        }
        body += values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
