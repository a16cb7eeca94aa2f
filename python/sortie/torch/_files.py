"""The file of Pipeline.save(), and the folder of a checkpoint, which has the same in parts.

A problem is returned, so that all ranks can raise it together.
"""

import contextlib
import io
import os
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from sortie.torch._trees import tensors_in

_PARTS = {"model": dict, "optimizer": dict, "steps": int, "extra": dict}
_OUTLINE = "outline.pt"
_PART_BYTES = 256 << 20  # so that rank 0 never holds the whole model


def write(path: Path, contents: dict[str, Any]) -> str | None:
    """An earlier file stays whole until the new one is."""
    partial = path.with_name(f"{path.name}.partial-{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(partial, contents)
        partial.replace(path)
        sync(path.parent)
    except (OSError, RuntimeError) as error:
        return unwritten(path, error)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return None


def write_in_parts(
    folder: Path, outline: dict[str, Any], pieces: Iterable[tuple[str, dict[str, Any]]]
) -> None:
    """Each piece belongs to the "model" or to the optimizer's "state". Raises as torch.save()."""
    part: dict[str, dict[str, Any]] = {"model": {}, "state": {}}
    count = size = 0
    for kind, piece in pieces:
        if size >= _PART_BYTES:
            _write(folder / _part_name(count), part)
            part, count, size = {"model": {}, "state": {}}, count + 1, 0
        part[kind].update(piece)
        size += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(piece))
    _write(folder / _part_name(count), part)
    _write(folder / _OUTLINE, {**outline, "parts": count + 1})
    sync(folder)


def unwritten(path: Path, error: Exception) -> str:
    return f"{path}: cannot be written: {getattr(error, 'strerror', None) or error}."


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # not every file system can
        os.fsync(descriptor)
    os.close(descriptor)


def damage_in(folder: Path) -> str | None:
    """Reads all of a checkpoint, as torch.load() looks at no checksum."""
    for path in sorted(folder.glob("*.pt")):
        try:
            with zipfile.ZipFile(path) as archive:
                sound = archive.testzip() is None
        except Exception:  # a damaged file can raise almost anything
            sound = False
        if not sound:
            return f"{path}: it is damaged."
    return read(folder)[1]


def read(path: Path) -> tuple[dict[str, Any], str | None]:
    """Maps the file, so that a rank reads only its own part."""
    try:
        contents = _map(path / _OUTLINE if path.is_dir() else path)
        for number in range(contents["parts"] if path.is_dir() else 0):
            part = _map(path / _part_name(number))
            contents["model"].update(part["model"])
            contents["optimizer"]["state"].update(part["state"])
    except OSError as error:
        return {}, f"{error.filename or path}: cannot be read: {error.strerror or error}."
    except Exception:  # a damaged file can raise almost anything
        return {}, f"{path}: it is damaged, or is no file that save() wrote."
    if isinstance(contents, dict) and all(
        isinstance(contents.get(name), kind) for name, kind in _PARTS.items()
    ):
        return contents, None
    return {}, f"{path}: save() did not write it. A model's state dict goes to load_state_dict()."


def is_plain(value: object) -> bool:
    """Whether read() would accept it."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError, ValueError):
        return False
    return True


def _write(path: Path, contents: object) -> None:
    with path.open("wb") as file:
        torch.save(contents, file)
        file.flush()
        os.fsync(file.fileno())


def _map(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _part_name(number: int) -> str:
    return f"part-{number:05}.pt"
