"""State dicts of the whole model. They go by name, so they suit any mesh."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sortie.torch._pieces import Piece, Pieces
from sortie.torch._setup import Placement
from sortie.torch._trees import bytes_in, on_cpu
from sortie.torch._weights import Weight
from sortie.torch._world import World

_MOST_NAMED = 5

Groups = list[tuple[dict[str, Any], list[str]]]  # of one optimizer: settings and names


class State:
    """Every rank takes part in each method. Of those that gather, only `readers` get the whole."""

    def __init__(
        self,
        world: World,
        placement: Placement,
        layers: Mapping[str, nn.Module],
        weights: list[Weight],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._world, self._placement = world, placement
        self._layers, self._weights, self.optimizer = layers, weights, optimizer
        self._names = {weight.own: weight.names[0] for weight in weights if weight.own is not None}

    def of_model(self, readers: Sequence[int]) -> dict[str, Any]:
        return OrderedDict(item for _, part in self.layers(readers) for item in part.items())

    def of_optimizer(self, readers: Sequence[int]) -> dict[str, Any]:
        own, states = self._own_states(), {}
        for weight in self._weights:
            name, source = weight.names[0], self._placement.rank_of(weight.stages[0], 0)
            state = self._world.share(source, readers, functools.partial(on_cpu, own.get(name)))
            if state is not None and self._world.rank in readers:
                states[name] = state
        return {"state": states, "param_groups": self.groups()}

    def layers(self, readers: Sequence[int]) -> Iterator[tuple[str, dict[str, Any]]]:
        for layer, chunk in self._placement.chunk_of.items():
            source = self._placement.rank_of(self._placement.stage_of[chunk], 0)
            part = self._world.share(source, readers, functools.partial(self._copy_layer, layer))
            if self._world.rank in readers:
                yield layer, part

    def refer_to(self, pieces: Pieces, replicas: int) -> dict[str, Any]:
        """Returns this rank's part of a checkpoint's outline. The first `replicas` save for all."""
        placement, rank = self._placement, self._world.rank
        copies = [placement.rank_of(placement.stage, replica) for replica in range(replicas)]
        names = {name: weight.names[0] for weight in self._weights for name in weight.names}
        spare = {n for one in self._weights if one.stages[0] != placement.stage for n in one.names}
        own = self._buffers()
        buffers = {key: pieces.add(key, f"buffer-{rank}", own[key], [rank]) for key in own}

        def add(key: str, slot: str, value: Any) -> Any:
            return pieces.add(names.get(key, key), slot, value, copies, key in spare)

        if rank not in copies:
            return {"model": {}, "state": {}, "buffers": buffers}
        model = {k: buffers[k] if k in own else add(k, "weight", v) for k, v in self._own().items()}
        states = {
            name: {slot: add(name, f"state-{slot}", value) for slot, value in state.items()}
            for name, state in self._own_states().items()
        }
        first = placement.replica == 0
        return {
            "model": {key: one for key, one in model.items() if first and key not in spare},
            "state": {key: one for key, one in states.items() if first and key not in spare},
            "buffers": {} if first else buffers,
        }

    def groups(self) -> list[dict[str, Any]]:
        """The ranks' groups that have the same settings become one."""
        merged: dict[str, tuple[dict[str, Any], set[str]]] = {}
        for groups in self._world.all_gather(self.own_groups()):
            for settings, names in (group for group in groups if group[1]):
                merged.setdefault(repr(settings), (settings, set()))[1].update(names)
        order = [weight.names[0] for weight in self._weights]
        return [
            {**settings, "params": [name for name in order if name in names]}
            for settings, names in merged.values()
        ]

    def own_groups(self) -> Groups:
        return [
            (
                on_cpu(_settings_of(group)),
                [self._names[one] for one in group["params"] if one in self._names],
            )
            for group in self.optimizer.param_groups
        ]

    def own_buffers(self) -> dict[str, Tensor]:
        """Each replica has its own, and the first one's are the model's."""
        return self._buffers() if self._placement.replica > 0 else {}

    def size(self) -> int:
        """The bytes of the model and of the optimizer's state so far."""
        sizes = {key: bytes_in(value) for key, value in self._own().items()}
        for parameter, name in self._names.items():
            sizes[name] = bytes_in([parameter, self.optimizer.state.get(parameter)])
        return sum({k: v for of in self._world.all_gather(sizes) for k, v in of.items()}.values())

    def overflow(self) -> str | None:
        """Names a trained weight that is not finite, on every rank."""
        trained = (one for one in self._names if one.requires_grad)
        own = next((self._names[one] for one in trained if not one.isfinite().all()), None)
        name = self._world.first(own)
        return name and f'the weight "{name}" is not finite. Try a lower learning rate.'

    def versions(self) -> list[tuple[int, torch.dtype]]:
        """They change whenever this rank's parameters do."""
        return [(parameter._version, parameter.dtype) for parameter in self._names]

    def load(
        self,
        model: Mapping[str, Any] | None,
        optimizer: Mapping[str, Any] | None,
        strict: bool = True,
        groups: Groups | None = None,
        only_check: bool = False,
    ) -> None:
        """Changes nothing unless all of it fits on all ranks. `groups` are this stage's own."""
        if [names for _, names in groups or ()] != [names for _, names in self.own_groups()]:
            groups = None
        problem, needed = None, []
        if model is not None:
            model, own = self._with_tied_copies(model), self._own()
            problem = self._misfit_of_model(model, own, strict)
            needed += [model.get(key) for key in own]
        if optimizer is not None:
            problem = problem or self._misfit_of_optimizer(optimizer, groups)
            for name in () if problem else self._names.values():
                needed += optimizer["state"].get(name, {}).values()
        lacks = (one.problem() for one in needed if isinstance(one, Piece))
        self._world.agree(problem or next(filter(None, lacks), None))
        if model is not None and not only_check:
            self._load_model(model)
        if optimizer is not None and not only_check:
            self._load_optimizer(optimizer, groups)

    def _own(self, keep_vars: bool = False) -> dict[str, Any]:
        layers = self._layers.items()
        parts = (one.state_dict(prefix=f"{name}.", keep_vars=keep_vars) for name, one in layers)
        return {key: value for part in parts for key, value in part.items()}

    def _buffers(self) -> dict[str, Tensor]:
        own = self._own(keep_vars=True).items()
        return {key: value.detach() for key, value in own if type(value) is Tensor}

    def _own_states(self) -> dict[str, Any]:
        """In the same order on all replicas."""
        own = self.optimizer.state_dict()
        names = self._names_by_index(own).items()
        return {name: own["state"][index] for index, name in names if index in own["state"]}

    def _copy_layer(self, layer: str) -> Any:
        return on_cpu(self._layers[layer].state_dict(prefix=f"{layer}."))

    def _names_by_index(self, own: Mapping[str, Any]) -> dict[int, str]:
        return {
            index: self._names[parameter]
            for packed, group in zip(own["param_groups"], self.optimizer.param_groups, strict=True)
            for index, parameter in zip(packed["params"], group["params"], strict=True)
            if parameter in self._names
        }

    def _with_tied_copies(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """A file may have a tied weight under one name only. Of several, the last counts."""
        completed = dict(model)
        for weight in self._weights:
            if found := [name for name in weight.names if name in model]:
                completed.update(dict.fromkeys(weight.names, model[found[-1]]))
        return completed

    def _misfit_of_model(
        self, model: Mapping[str, Any], own: Mapping[str, Any], strict: bool
    ) -> str | None:
        keys = dict.fromkeys(key for part in self._world.all_gather(list(own)) for key in part)
        missing = [key for key in keys if key not in model]
        unknown = [key for key in model if key not in keys]
        if strict and (missing or unknown):
            faults = [f"lacks {some_of(missing)}"] if missing else []
            faults += [f"has {some_of(unknown)}, which the model lacks"] if unknown else []
            return f"the state dict {', and '.join(faults)}. With strict=False, the rest is loaded."
        for key, value in own.items():
            given = getattr(model.get(key, value), "shape", None)
            if isinstance(value, Tensor) and given != value.shape:
                found = "is no tensor" if given is None else f"has shape {list(given)}"
                return (
                    f'"{key}" {found} in the state dict, but is {list(value.shape)} in the model.'
                )
        return None

    def _misfit_of_optimizer(self, saved: Mapping[str, Any], groups: Groups | None) -> str | None:
        if "state" not in saved or "param_groups" not in saved:
            return "that is no optimizer state. Give what optimizer_state_dict() returned."
        known = {
            name: n for n, group in enumerate(saved["param_groups"]) for name in group["params"]
        }
        own = self._names_by_index(self.optimizer.state_dict()).values()
        if missing := [name for name in own if name not in known]:
            return (
                f"the optimizer's state lacks {some_of(missing)}. Give what "
                "optimizer_state_dict() returned for the same model."
            )
        for _, names in self.own_groups() if groups is None else ():
            if others := [name for name in names if known[name] != known[names[0]]]:
                return (
                    f'"{names[0]}" and "{others[0]}" are in one group of the optimizer, but were '
                    "saved with different settings. Group them as before, or use the same stages."
                )
        return None

    def _load_model(self, saved: Mapping[str, Any]) -> None:
        for name, module in self._layers.items():
            keys = (key for key in module.state_dict() if f"{name}.{key}" in saved)
            part = {key: saved[f"{name}.{key}"] for key in keys}
            read = {key: one.read() for key, one in part.items() if isinstance(one, Piece)}
            module.load_state_dict({**part, **read}, strict=False)

    def _load_optimizer(self, saved: Mapping[str, Any], groups: Groups | None) -> None:
        own = self.optimizer.state_dict()
        names = self._names_by_index(own)
        group_of = {name: group for group in saved["param_groups"] for name in group["params"]}
        for group in own["param_groups"]:
            sources = [group_of[names[index]] for index in group["params"] if index in names]
            # A group without parameters follows the first, so that it shows the learning rate.
            for source in (sources or saved["param_groups"])[:1]:
                group.update(_settings_of(source))
        for group, (settings, _) in zip(own["param_groups"], groups or (), strict=False):
            group.update(settings)
        own["state"] = {
            index: {
                slot: one.read() if isinstance(one, Piece) else copy.deepcopy(one)
                for slot, one in saved["state"][name].items()
            }
            for index, name in names.items()
            if name in saved["state"]
        }
        self.optimizer.load_state_dict(own)


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def some_of(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f'"{name}"' for name in names[:_MOST_NAMED]) + more
