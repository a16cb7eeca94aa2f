"""Which ranks hold each parameter, and how they come to hold the same values."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sortie.torch._setup import Placement
from sortie.torch._trees import digest, on_cpu
from sortie.torch._world import World


@dataclass
class Weight:
    """One parameter of the whole model."""

    names: list[str]  # several if it is tied; the first is that of named_parameters()
    chunks: list[int]
    stages: list[int]  # the first counts it in the norm, and saves its optimizer state
    elements: int  # a complex number is two
    wide: bool  # of float64
    trained: bool
    own: nn.Parameter | None  # this rank's copy


def find_weights(
    world: World,
    placement: Placement,
    layers: Mapping[str, nn.Module],
    existing: Mapping[nn.Parameter, int],
    tied: Iterable[Sequence[str]],
) -> list[Weight]:
    """Also makes the parameters that `tied` names one object, where a rank has several."""
    own = dict(_named_parameters(layers))
    identities: dict[nn.Parameter, str] = {
        parameter: f"existing {number}" for parameter, number in existing.items()
    }
    report = {
        f"{layer}.{name}": (
            placement.chunk_of[layer],
            identities.setdefault(parameter, f"built as {layer}.{name}"),
            (f"{parameter.dtype} {list(parameter.shape)}", parameter.numel()),
            parameter.requires_grad,
        )
        for layer, module in layers.items()
        for name, parameter in module.named_parameters(remove_duplicate=False)
    }
    facts = _merge_reports(world, placement, world.all_gather(report))
    weights = []
    for names in _tie(world, facts, tied):
        chunks = sorted({facts[name][0] for name in names})
        kind, elements = facts[names[0]][2]
        here = [name for name in names if name in own]
        for name in here:
            if own[name] is not own[here[0]]:
                _rebind(layers, own[name], own[here[0]])
        weights.append(
            Weight(
                names,
                chunks,
                list(dict.fromkeys(placement.stage_of[chunk] for chunk in chunks)),
                elements * (2 if "complex" in kind else 1),
                kind.startswith(("torch.float64", "torch.complex128")),
                any(facts[name][3] for name in names),
                own[here[0]] if here else None,
            )
        )
    return weights


def equalize(
    world: World, placement: Placement, layers: Mapping[str, nn.Module], weights: list[Weight]
) -> None:
    """Gives all copies of a parameter or a buffer the first one's values."""
    copies: dict[str, Tensor] = {
        weight.names[0]: weight.own
        for weight in weights
        if weight.own is not None and placement.copies_of(weight.stages) > 1
    }
    for layer, module in layers.items() if placement.replicas > 1 else ():
        copies.update(module.named_buffers(prefix=layer))
    digests = world.all_gather({name: digest(tensor) for name, tensor in copies.items()})
    sources = {weight.names[0]: placement.rank_of(weight.stages[0], 0) for weight in weights}
    for name in dict.fromkeys(name for of_rank in digests for name in of_rank):
        holders = [rank for rank, of_rank in enumerate(digests) if name in of_rank]
        source = sources.get(name, holders[0])
        readers = [rank for rank in holders if digests[rank][name] != digests[source][name]]
        if not readers:
            continue
        values = world.share(source, readers, functools.partial(on_cpu, copies.get(name)))
        if world.rank in readers:
            with torch.no_grad():
                copies[name].copy_(values)


def _named_parameters(layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Parameter]]:
    for layer, module in layers.items():
        yield from module.named_parameters(prefix=layer, remove_duplicate=False)


def _merge_reports(
    world: World, placement: Placement, reports: list[dict[str, Any]]
) -> dict[str, Any]:
    """Of all parameters, in the order of their layers."""
    for rank, (_, stage) in enumerate(placement.places):
        first = placement.rank_of(stage, 0)
        for name in [*reports[first], *reports[rank]]:
            if reports[rank].get(name) != reports[first].get(name):
                raise world.refusal(
                    f'ranks {first} and {rank} differ in the parameter "{name}". Every rank must '
                    "build the same model."
                )
    facts = {name: fact for report in reports for name, fact in report.items()}
    return dict(sorted(facts.items(), key=lambda entry: entry[1][0]))


def _tie(world: World, facts: dict[str, Any], tied: Iterable[Sequence[str]]) -> list[list[str]]:
    """The names of each parameter."""
    identity = {name: fact[1] for name, fact in facts.items()}
    for names in tied:
        for name in names:
            if name not in facts:
                raise world.refusal(
                    f'tied names "{name}", which is no parameter. They are called as in '
                    f'state_dict(), such as "{next(iter(facts), "0.weight")}".'
                )
        merged = {identity[name] for name in names}
        identity = {
            name: identity[names[0]] if one in merged else one for name, one in identity.items()
        }
    groups: dict[str, list[str]] = {}
    for name, one in identity.items():
        group = groups.setdefault(one, [])
        group.append(name)
        if facts[name][2] != facts[group[0]][2]:
            raise world.refusal(
                f'"{group[0]}" and "{name}" are tied, but one is {facts[group[0]][2][0]} and the '
                f"other {facts[name][2][0]}."
            )
    return list(groups.values())


def _rebind(layers: Mapping[str, nn.Module], old: nn.Parameter, new: nn.Parameter) -> None:
    for module in (module for layer in layers.values() for module in layer.modules()):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter is old:
                setattr(module, name, new)
