"""What checkpoints keep of the Python tasks in one process."""

import functools
import importlib
import pickle
import sys
from typing import Any, NamedTuple

from sortie._calls import TaskError
from sortie._operator import Operator
from sortie._pickling import dumps

# The global random generators, by module: what gets the state, and what sets it.
_GENERATORS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}


class _Look(NamedTuple):
    """Digests of a callable without hooks of its own."""

    unsavable: bytes
    tensors: bytes  # of an nn.Module: all that its state_dict() has


def _owner_of(op: Operator) -> Any:
    """The object whose hooks count."""
    function = op.function
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__self__", function)


def has_hooks(op: Operator) -> bool:
    """Those that every nn.Module inherits do not count, as they miss its plain attributes."""
    owner = _owner_of(op)
    return _can_load(owner) and not _is_plain_module(owner)


def _can_load(owner: Any) -> bool:
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


def _is_plain_module(owner: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and all(
        getattr(type(owner), name, None) is getattr(torch.nn.Module, name)
        for name in ("state_dict", "get_extra_state")
    )


def _digest(value: Any, apart: Any = ()) -> bytes:
    from sortie._digest import digest  # cloudpickle is slow to import

    return digest(value, apart)


def _look_at(op: Operator) -> _Look | str:
    """Or why that cannot be done."""
    owner = _owner_of(op)
    try:
        tensors = owner.state_dict(keep_vars=True) if _is_plain_module(owner) else {}
        return _Look(_digest((op.function, op.gradient), tensors.values()), _digest(dict(tensors)))
    except Exception as error:  # a __reduce__ may raise anything
        return f"it may keep state ({error}), and has no hooks"


def _generators() -> dict[str, Any]:
    # NumPy's is made on its first use, which would look like a draw.
    names = (name for name in _GENERATORS if name != "torch" or name in sys.modules)
    return {name: getattr(importlib.import_module(name), _GENERATORS[name][0])() for name in names}


class States:
    """A callable with hooks is saved through them. One without is compared with how it began."""

    def __init__(self) -> None:
        self._first: dict[str, _Look | str | None] = {}
        self._first_generators: dict[str, bytes] | None = None
        self._blind_sources: set[str] = set()
        self._origins: dict[int, int] = {}  # by the id of what was loaded: the rank that saved it

    def begin(self, name: str, op: Operator) -> None:
        """Call it before the op's first call."""
        if name in self._first:
            return
        self._first[name] = None if has_hooks(op) else _look_at(op)
        if self._first_generators is None:
            self._first_generators = {key: _digest(now) for key, now in _generators().items()}

    def note_blind_source(self, name: str) -> None:
        """It has emitted rows without asking for their place in the run."""
        self._blind_sources.add(name)

    def save(self, name: str, op: Operator, rank: int) -> bytes | str | None:
        """The state, or why it cannot be saved. None if there is none."""
        self.begin(name, op)
        first = self._first[name]
        now = _look_at(op) if isinstance(first, _Look) else first
        if isinstance(now, str):
            return now
        if isinstance(first, _Look) and now is not None and now.unsavable != first.unsavable:
            return "it has changed since its first call, and has no hooks"
        saved: dict[str, Any] = {}
        if first is None or now != first:
            saved["state"] = _owner_of(op).state_dict()
        if drawn := self._generators_drawn_from():
            saved["generators"] = drawn
        if saved:
            return dumps(saved | {"rank": rank})
        if name in self._blind_sources:  # it reads a pipe, say
            return "it is a source that neither goes by sortie.context() nor has hooks"
        return None

    def load(self, name: str, op: Operator, pickled: bytes) -> None:
        self.begin(name, op)
        saved = pickle.loads(pickled)
        if "state" in saved:
            owner = _owner_of(op)
            if not _can_load(owner):
                raise TaskError("it has no state_dict() and load_state_dict() any more.")
            self._claim(owner, "its callable", saved["rank"])
            owner.load_state_dict(saved["state"])
        elif has_hooks(op):
            raise TaskError("its hooks came too late for this checkpoint.")
        for key, state in saved.get("generators", {}).items():
            module = importlib.import_module(key)
            self._claim(module, f"the global generator of {key}", saved["rank"])
            getattr(module, _GENERATORS[key][1])(state)

    def _generators_drawn_from(self) -> dict[str, Any]:
        first = self._first_generators or {}
        return {key: now for key, now in _generators().items() if _digest(now) != first.get(key)}

    def _claim(self, item: Any, what: str, rank: int) -> None:
        if (other := self._origins.setdefault(id(item), rank)) != rank:
            raise TaskError(
                f"{what} had one state on rank {other} and another on rank {rank}, whose tasks "
                "now share a rank. Keep them apart, as they were."
            )
