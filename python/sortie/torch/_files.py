"""The file of Pipeline.save(). A problem is returned, so that all ranks can raise it together."""

import contextlib
import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch

_PARTS = {"model": dict, "optimizer": dict, "steps": int, "extra": dict}


def write(path: Path, contents: dict[str, Any]) -> str | None:
    """An earlier file stays whole until the new one is."""
    if not _is_plain(contents["extra"]):
        return "save() takes only tensors, numbers and strings, alone or in lists and dicts."
    partial = path.with_name(f"{path.name}.partial-{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        return f"{path}: cannot be written: {getattr(error, 'strerror', None) or error}."
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return None


def read(path: Path) -> tuple[dict[str, Any], str | None]:
    """Maps the file, so that a rank reads only its own part."""
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        return {}, f"{path}: cannot be read: {error.strerror or error}."
    except Exception:  # a damaged file can raise almost anything
        return {}, f"{path}: it is damaged, or is no file that save() wrote."
    if isinstance(contents, dict) and all(
        isinstance(contents.get(name), kind) for name, kind in _PARTS.items()
    ):
        return contents, None
    return {}, f"{path}: save() did not write it. A model's state dict goes to load_state_dict()."


def _is_plain(value: object) -> bool:
    """Whether read() would accept it."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True
