"""All that a Pipeline needs in order to go on with the same bits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sortie._errors import InputError
from sortie.torch._placement import Placement
from sortie.torch._randomness import Randomness, generator_states, set_generator_states
from sortie.torch._state import State
from sortie.torch._world import World


class Snapshot:
    """Every rank takes part in each method."""

    def __init__(
        self, world: World, placement: Placement, state: State, randomness: Randomness
    ) -> None:
        self._world, self._placement = world, placement
        self.state, self.randomness = state, randomness
        self.steps = 0

    def generators(self) -> dict[str, Any]:
        """As much of a file as restore_generators() needs."""
        own = {"place": self._place(), "generators": generator_states()}
        return {"cuts": self._cuts(), "ranks": self._world.all_gather(own)}

    def outline(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        """For rank 0: the contents of a file, but for the weights and the optimizer's state."""
        world = self._world
        own = {
            "place": self._place(),
            "extra": dict(extra),
            "generators": generator_states(),
            "groups": self.state.own_groups(),
            "buffers": self.state.own_buffers() if self._placement.replica > 0 else {},
        }
        ranks = []
        for rank in range(world.size):
            found = world.share(rank, [0], lambda: own)
            if world.rank == 0:
                rest = found["extra"].items()
                differing = {k: v for k, v in rest if k not in extra or not _same(v, extra[k])}
                ranks.append({**found, "extra": differing, "gave": list(found["extra"])})
        return {
            "model": {},
            "optimizer": {"state": {}, "param_groups": self.state.groups()},
            "steps": self.steps,
            "extra": dict(extra),
            "seed": self.randomness.seed,
            "evaluations": self.randomness.evaluations,
            "cuts": self._cuts(),
            "ranks": ranks,
        }

    def check(self, contents: Mapping[str, Any]) -> None:
        self.state.check(contents["model"], contents["optimizer"], True, self._groups(contents))

    def restore(self, contents: Mapping[str, Any]) -> None:
        self.state.load(contents["model"], contents["optimizer"], True, self._groups(contents))
        if self._has_the_mesh_of(contents):
            self.state.load_own_buffers(self._peers(contents)[0]["buffers"])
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

    def _place(self) -> list[int]:
        return [self._placement.replica, self._placement.stage]

    def _cuts(self) -> list[Any]:
        return [list(self._placement.chunks), self._placement.stage_of]

    def _has_the_mesh_of(self, contents: Mapping[str, Any]) -> bool:
        return contents.get("cuts") == self._cuts() and len(contents["ranks"]) == self._world.size

    def _peers(self, contents: Mapping[str, Any]) -> list[Any]:
        """The saved ranks that this one stands for."""
        ranks, placement = list(contents.get("ranks", ())), self._placement
        if self._has_the_mesh_of(contents):
            return [one for one in ranks if one["place"] == self._place()]
        if contents.get("cuts") == self._cuts():
            return [one for one in ranks if one["place"][1] == placement.stage]
        return ranks

    def _groups(self, contents: Mapping[str, Any]) -> Any:
        return self._peers(contents)[0]["groups"] if contents.get("cuts") == self._cuts() else None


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
