"""All that a Pipeline needs in order to go on with the same bits, and where that is kept.

The file of save() has it all. A checkpoint has the same as its outline, but for the large tensors,
which each rank writes and reads for itself.
"""

import contextlib
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sortie import _native
from sortie._errors import InputError
from sortie.torch._pieces import Pieces, resolve
from sortie.torch._randomness import Randomness, generator_states, set_generator_states
from sortie.torch._setup import Placement
from sortie.torch._state import State
from sortie.torch._trees import on_cpu
from sortie.torch._world import World, decode, encode

_PARTS = {"model": dict, "optimizer": dict, "steps": int, "extra": dict}
_OUTLINE = ("script", "outline")  # its name and its slot


class Snapshot:
    """Every rank takes part in each method."""

    def __init__(
        self, world: World, placement: Placement, state: State, randomness: Randomness
    ) -> None:
        self._world, self._placement = world, placement
        self._place = [placement.replica, placement.stage]
        self._cuts = [list(placement.chunks), placement.stage_of]
        self.state, self.randomness = state, randomness
        self.steps = 0

    def generators(self) -> dict[str, Any]:
        """As much of a file as restore_generators() needs."""
        own = {"place": self._place, "generators": generator_states()}
        return {"cuts": self._cuts, "ranks": self._world.all_gather(own)}

    def save(self, path: Path, extra: dict[str, Any]) -> None:
        world, state = self._world, self.state
        problem = "save() takes only tensors, numbers and strings, alone or in lists and dicts."
        world.agree(None if _is_plain(extra) else problem)
        if overflow := state.overflow():
            raise world.refusal(f"{path} is not written: {overflow}")
        contents = self._gather(extra, {"buffers": on_cpu(state.own_buffers())})
        contents.update(model=state.of_model([0]), optimizer=state.of_optimizer([0]))
        world.agree(_write(path, contents) if world.rank == 0 else None)

    def for_checkpoint(self, more: dict[str, Any], changed: bool, keeper: bool) -> Pieces | None:
        """None if it could not be read again. Replicas share the work, unless all may differ."""
        world, pieces = self._world, Pieces()
        own = self.state.refer_to(pieces, 1 if changed else self._placement.replicas)
        if not all(world.all_gather(_is_plain([own, self.state.own_groups()]))):
            return None
        pieces.settle_differences(world)
        contents = {**self._gather({}, own), **more}
        for rank in contents["ranks"]:
            contents["model"].update(rank.pop("model"))
            contents["optimizer"]["state"].update(rank.pop("state"))
        keepers = [rank for rank, keeps in enumerate(world.all_gather(keeper)) if keeps]
        outline = world.share(
            0, keepers, lambda: torch.frombuffer(bytearray(encode(contents)), dtype=torch.uint8)
        )
        if outline is not None:
            pieces.add(*_OUTLINE, outline, [world.rank])
        return pieces

    def read(self, path: str | os.PathLike[str], verify: bool = True) -> dict[str, Any]:
        """Of the large tensors, a rank will read only its own."""
        contents, problem = None, None
        try:
            if os.path.isdir(path):
                stored = _native.open_checkpoint(self._world.native, os.path.abspath(path), verify)
                contents = decode(stored.read_bytes(*_OUTLINE))
                buffers = (rank["buffers"] for rank in contents["ranks"])
                for values in (
                    contents["model"],
                    *contents["optimizer"]["state"].values(),
                    *buffers,
                ):
                    resolve(values, stored)
            else:
                contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except InputError as error:
            problem = str(error)
        except OSError as error:
            problem = f"{path}: cannot be read: {error.strerror or error}."
        except Exception:  # a damaged file can raise almost anything
            problem = f"{path}: it is damaged, or is no file that save() wrote."
        self._world.agree(problem)
        if isinstance(contents, dict) and all(
            isinstance(contents.get(name), kind) for name, kind in _PARTS.items()
        ):
            return contents
        raise self._world.refusal(
            f"{path}: save() did not write it. A model's state dict goes to load_state_dict()."
        )

    def restore(self, contents: Mapping[str, Any], only_check: bool = False) -> None:
        model, peers = contents["model"], self._peers(contents)
        groups = peers[0]["groups"] if contents.get("cuts") == self._cuts else None
        if self._has_the_mesh_of(contents):
            own, saved = self.state.own_buffers(), peers[0]["buffers"].items()
            model = {**model, **{k: v for k, v in saved if k in own and v.shape == own[k].shape}}
        self.state.load(model, contents["optimizer"], groups=groups, only_check=only_check)
        if only_check:
            return
        self.steps = contents["steps"]
        self.randomness.seed = contents.get("seed", self.randomness.seed)
        self.randomness.evaluations = contents.get("evaluations", 0)

    def restore_generators(self, contents: Mapping[str, Any]) -> None:
        states = [peer["generators"] for peer in self._peers(contents)]
        if states and all(_same(one, states[0]) for one in states):
            set_generator_states(states[0])

    def extras(self, contents: Mapping[str, Any]) -> "Extras":
        """This rank's own, and rank 0's for those that it did not give."""
        values: dict[str, list[Any]] = {}
        for peer in self._peers(contents):
            for name in peer["gave"]:
                value = (peer if name in peer["extra"] else contents)["extra"][name]
                values.setdefault(name, []).append(value)
        extras = Extras({**contents["extra"], **{name: one[0] for name, one in values.items()}})
        extras.withheld = {k for k, v in values.items() if not all(_same(one, v[0]) for one in v)}
        for name in extras.withheld:
            del extras[name]
        return extras

    def _gather(self, extra: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """For rank 0: the contents, but for the weights and the optimizer's state."""
        own = {**own, "place": self._place, "extra": extra, "gave": list(extra)}
        own.update(generators=generator_states(), groups=self.state.own_groups())
        ranks = []
        for rank in range(self._world.size):
            found = self._world.share(rank, [0], lambda: own)
            if self._world.rank == 0:
                rest = found["extra"].items()
                differing = {k: v for k, v in rest if k not in extra or not _same(v, extra[k])}
                ranks.append({**found, "extra": differing})
        return {
            "model": {},
            "optimizer": {"state": {}, "param_groups": self.state.groups()},
            "steps": self.steps,
            "extra": extra,
            "seed": self.randomness.seed,
            "evaluations": self.randomness.evaluations,
            "cuts": self._cuts,
            "ranks": ranks,
        }

    def _has_the_mesh_of(self, contents: Mapping[str, Any]) -> bool:
        return contents.get("cuts") == self._cuts and len(contents["ranks"]) == self._world.size

    def _peers(self, contents: Mapping[str, Any]) -> list[Any]:
        """The saved ranks that this one stands for."""
        ranks = list(contents.get("ranks", ()))
        if self._has_the_mesh_of(contents):
            return [one for one in ranks if one["place"] == self._place]
        if contents.get("cuts") == self._cuts:
            return [one for one in ranks if one["place"][1] == self._placement.stage]
        return ranks


class Extras(dict[str, Any]):
    """Refuses a value that belonged to ranks which this mesh does not have."""

    withheld: set[str]

    def __missing__(self, name: str) -> Any:
        if name not in self.withheld:
            raise KeyError(name)
        raise InputError(
            f'the extra "{name}" differed between the ranks that saved it, so it has no value on '
            "another mesh. Load it with the same pp, dp and cuts, or make it anew."
        )

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or name in self.withheld else default


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dtype == other.dtype and bool(torch.equal(one.cpu(), other.cpu()))
    if type(one) is not type(other):
        return False
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, Sequence) and not isinstance(one, str | bytes):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other or (one != one and other != other))  # NaN


def _is_plain(value: object) -> bool:
    """Whether it can be read again."""
    try:
        decode(encode(value))
    except (pickle.PickleError, AttributeError, TypeError, ValueError):
        return False
    return True


def _write(path: Path, contents: dict[str, Any]) -> str | None:
    """Returns the problem. An earlier file stays whole until the new one is."""
    partial = path.with_name(f"{path.name}.partial-{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _native.sync_path(os.fspath(path.parent))
    except (OSError, RuntimeError) as error:
        return f"{path}: cannot be written: {getattr(error, 'strerror', None) or error}."
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return None
