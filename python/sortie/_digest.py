"""Tells whether a callable has changed, by a digest of all that it can reach."""

import functools
import hashlib
import io
import pickle
import sys
import threading
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED = type(functools.lru_cache(len))


def digest(value: Any, apart: Collection[Any] = ()) -> bytes:
    """Leaves out the objects in `apart`. Raises if it meets what it cannot look into."""
    found = hashlib.sha256()
    _Describer(found.update, apart).dump(value)
    return found.digest()


class _Describer(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Its output is never loaded. So it can follow code into globals, where pickle writes names."""

    def __init__(self, write: Any, apart: Collection[Any]) -> None:
        def write_in_place(buffer: pickle.PickleBuffer) -> None:
            write(buffer.raw())

        super().__init__(SimpleNamespace(write=write), 5, buffer_callback=write_in_place)
        self._apart = {id(item) for item in apart}

    def reducer_override(self, item: Any) -> Any:
        if item is str:
            return NotImplemented
        parts = () if id(item) in self._apart else _parts_of(item)
        # As a state, the parts come after the item, and so may refer to it.
        return NotImplemented if parts is None else (str, (), [parts])


def _parts_of(item: Any) -> Any:
    """None if pickle's own view of it will do."""
    torch = sys.modules.get("torch")
    if isinstance(item, FunctionType):
        cells = item.__closure__
        reads = _globals_of(item) if _is_users(item.__module__) else []
        return item.__qualname__, cells, item.__defaults__, item.__kwdefaults__, vars(item), reads
    if isinstance(item, type):
        return item.__qualname__, _members_of(item) if _is_users(item.__module__) else ()
    if isinstance(item, ModuleType):
        return item.__name__
    if isinstance(item, _CACHED):
        return item.__wrapped__
    if isinstance(item, np.memmap):  # which pickle would read into memory
        return np.asarray(item) if item.flags.writeable else (item.filename, item.shape)
    if torch is not None and isinstance(item, torch.Tensor):  # of which pickle would keep a copy
        flat = item.detach().cpu().contiguous().view(-1)
        return item.shape, hashlib.sha256(flat.view(torch.uint8).numpy()).digest()
    if isinstance(item, _LOCKS) or item is sys.stdout or item is sys.stderr:
        return ()
    if isinstance(item, io.IOBase):
        raise TypeError("it holds an open file")
    return None


def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package == "sortie" or package in sys.stdlib_module_names:
        return False
    path = str(getattr(sys.modules.get(str(module)), "__file__", ""))
    return "site-packages" not in path and "dist-packages" not in path


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _globals_of(function: FunctionType) -> list[dict[str, Any]]:
    """What its code names, in its own module and in each of the user's that it names."""
    names = sorted(set(_names_in(function.__code__)))
    modules = [sys.modules[name] for name in names if name in sys.modules]
    spaces = [function.__globals__]
    found: list[dict[str, Any]] = []
    for space in spaces:
        found.append({name: space[name] for name in names if name in space})
        for value in (*found[-1].values(), *modules):
            is_users = isinstance(value, ModuleType) and _is_users(value.__name__)
            if is_users and all(vars(value) is not seen for seen in spaces):
                spaces.append(vars(value))
    return found


def _members_of(kind: type) -> Any:
    def counts(name: str, value: Any) -> bool:
        if isinstance(value, FunctionType | staticmethod | classmethod | property):
            return True
        return not (name.startswith(("__", "_abc_")) or hasattr(value, "__get__"))

    return kind.__bases__, {name: item for name, item in vars(kind).items() if counts(name, item)}
