"""State dicts of the whole model. They go by name, so they suit any mesh."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sortie.torch._placement import Placement
from sortie.torch._trees import map_leaves, tensors_in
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
        self._layers, self._weights, self._optimizer = layers, weights, optimizer
        self._names = {weight.own: weight.names[0] for weight in weights if weight.own is not None}

    def of_model(self, readers: Sequence[int]) -> dict[str, Any]:
        return OrderedDict(item for _, part in self.layers(readers) for item in part.items())

    def of_optimizer(self, readers: Sequence[int]) -> dict[str, Any]:
        return {"state": dict(self._states(readers)), "param_groups": self.groups()}

    def layers(self, readers: Sequence[int]) -> Iterator[tuple[str, dict[str, Any]]]:
        for layer, chunk in self._placement.chunk_of.items():
            source = self._placement.rank_of(self._placement.stage_of[chunk], 0)
            part = self._world.share(source, readers, functools.partial(self._copy_layer, layer))
            if self._world.rank in readers:
                yield layer, part

    def parts(self, readers: Sequence[int]) -> Iterator[tuple[str, dict[str, Any]]]:
        """The model and the optimizer's state, a little at a time."""
        yield from (("model", part) for _, part in self.layers(readers))
        yield from (("state", {name: state}) for name, state in self._states(readers))

    def groups(self) -> list[dict[str, Any]]:
        return self._merge(self._world.all_gather(self.own_groups()))

    def own_groups(self) -> Groups:
        return [
            (
                _on_cpu(_settings_of(group)),
                [self._names[one] for one in group["params"] if one in self._names],
            )
            for group in self._optimizer.param_groups
        ]

    def own_buffers(self) -> dict[str, Any]:
        """Each replica has its own."""
        return {name: _on_cpu(buffer) for name, buffer in self._buffers().items()}

    def load_own_buffers(self, saved: Mapping[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            if name in saved and saved[name].shape == buffer.shape:
                buffer.detach().copy_(saved[name])

    def without_values(self) -> Any:
        """All that this rank would save, but for its ordinary tensors."""
        own = [*map(dict, self._own().values()), self._optimizer.state_dict()["state"]]
        return map_leaves(_unless_tensor, own), self.own_groups()

    def size(self) -> int:
        """The bytes of the model and of the optimizer's state so far."""
        own = {key: value for part in self._own().values() for key, value in part.items()}
        sizes = {key: _bytes_in(value) for key, value in own.items()}
        for parameter, name in self._names.items():
            sizes[name] = _bytes_in([parameter, self._optimizer.state.get(parameter)])
        return sum({k: v for of in self._world.all_gather(sizes) for k, v in of.items()}.values())

    def overflow(self) -> str | None:
        """Names a trained weight that is not finite, on every rank."""
        trained = (one for one in self._names if one.requires_grad)
        own = next((self._names[one] for one in trained if not one.isfinite().all()), None)
        name = next(filter(None, self._world.all_gather(own)), None)
        return name and f'the weight "{name}" is not finite. Try a lower learning rate.'

    def versions(self) -> list[tuple[int, torch.dtype]]:
        """They change whenever this rank's parameters do."""
        return [(parameter._version, parameter.dtype) for parameter in self._names]

    def check(
        self,
        model: Mapping[str, Any] | None,
        optimizer: Mapping[str, Any] | None,
        strict: bool,
        groups: Groups | None = None,
    ) -> None:
        problem = None
        if model is not None:
            own = {key: value for part in self._own().values() for key, value in part.items()}
            problem = self._misfit_of_model(self._with_tied_copies(model), own, strict)
        if optimizer is not None:
            problem = problem or self._misfit_of_optimizer(optimizer, self._fitting(groups))
        self._world.agree(problem)

    def load(
        self,
        model: Mapping[str, Any] | None,
        optimizer: Mapping[str, Any] | None,
        strict: bool,
        groups: Groups | None = None,
    ) -> None:
        """Changes nothing unless all of it fits on all ranks. `groups` are this stage's own."""
        self.check(model, optimizer, strict, groups)
        if model is not None:
            model, own = self._with_tied_copies(model), self._own()
            for name, module in self._layers.items():
                part = {key[len(name) + 1 :]: model[key] for key in own[name] if key in model}
                module.load_state_dict(part, strict=False)
        if optimizer is not None:
            self._load_optimizer(optimizer, self._fitting(groups))

    def _own(self) -> dict[str, Any]:
        return {name: module.state_dict(prefix=f"{name}.") for name, module in self._layers.items()}

    def _buffers(self) -> dict[str, Tensor]:
        saved = {key for part in self._own().values() for key in part}
        return {
            name: buffer
            for layer, module in self._layers.items()
            for name, buffer in module.named_buffers(prefix=layer)
            if name in saved
        }

    def _states(self, readers: Sequence[int]) -> Iterator[tuple[str, Any]]:
        own = self._optimizer.state_dict()
        names = self._names_by_index(own)
        states = {names[index]: state for index, state in own["state"].items() if index in names}
        for weight in self._weights:
            name = weight.names[0]
            source = self._placement.rank_of(weight.stages[0], 0)
            state = self._world.share(source, readers, functools.partial(_on_cpu, states.get(name)))
            if state is not None and self._world.rank in readers:
                yield name, state

    def _fitting(self, groups: Groups | None) -> Groups | None:
        own = [names for _, names in self.own_groups()]
        return groups if groups and [names for _, names in groups] == own else None

    def _copy_layer(self, layer: str) -> Any:
        return _on_cpu(self._layers[layer].state_dict(prefix=f"{layer}."))

    def _names_by_index(self, own: Mapping[str, Any]) -> dict[int, str]:
        return {
            index: self._names[parameter]
            for packed, group in zip(own["param_groups"], self._optimizer.param_groups, strict=True)
            for index, parameter in zip(packed["params"], group["params"], strict=True)
            if parameter in self._names
        }

    def _merge(self, groups_by_rank: list[Any]) -> list[dict[str, Any]]:
        """The ranks' groups that have the same settings become one."""
        merged: dict[str, tuple[dict[str, Any], set[str]]] = {}
        for settings, names in (group for groups in groups_by_rank for group in groups):
            if names:
                merged.setdefault(repr(settings), (settings, set()))[1].update(names)
        order = [weight.names[0] for weight in self._weights]
        return [
            {**settings, "params": [name for name in order if name in names]}
            for settings, names in merged.values()
        ]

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
        own = self._names_by_index(self._optimizer.state_dict()).values()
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

    def _load_optimizer(self, saved: Mapping[str, Any], groups: Groups | None) -> None:
        own = self._optimizer.state_dict()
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
            index: copy.deepcopy(saved["state"][name])
            for index, name in names.items()
            if name in saved["state"]
        }
        self._optimizer.load_state_dict(own)


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _on_cpu(value: Any) -> Any:
    """A copy, which later steps leave alone."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _on_cpu(part) for key, part in value.items()}
    # A NumPy number, as from a learning rate's schedule, would not load without pickle.
    return float(value) if isinstance(value, float) else value


def _bytes_in(value: Any) -> int:
    return sum(one.numel() * one.element_size() for one in tensors_in(value))


def _unless_tensor(value: Any) -> Any:
    return None if type(value) is Tensor else _on_cpu(value)


def some_of(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f'"{name}"' for name in names[:_MOST_NAMED]) + more
