"""Splits a backward pass into I, which the stage before waits for, and W, which can wait.

A fork is a node of the autograd graph that leads both to the chunk's inputs and, by another edge,
to weights alone. I runs the graph towards the inputs and notes what arrives at each fork. W then
starts again from each fork, towards its weights. Autograd computes only what is asked for, so no
product is done twice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Work = Callable[[], None]

# These cannot run twice, or in part.
_INDIVISIBLE = ("CheckpointFunction", "CompiledFunction")


class _Arrivals:
    """A fork's hook. In W it undoes what the tensors' own hooks have just done a second time."""

    gradients: tuple[Tensor | None, ...] | None = None

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        if self.gradients is None:
            self.gradients = gradients
        return self.gradients


def input_gradients(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Work]:
    """Leaves each input's gradient in its `grad`. Returns W."""
    whole = functools.partial(torch.autograd.backward, outputs, gradients)
    if not inputs:
        return [whole]
    children = _graph_below(outputs)
    if any(type(node).__name__.startswith(_INDIVISIBLE) for node in children):
        whole()
        return []
    forks, urgent = _find_forks(children, outputs, inputs)
    arrivals = {fork: _Arrivals() for fork in forks}
    for fork, hook in arrivals.items():
        fork.register_prehook(hook)
    torch.autograd.backward(outputs, gradients, retain_graph=bool(forks), inputs=[*inputs, *urgent])
    return [
        functools.partial(_weight_gradients, fork, hook.gradients, forks[fork])
        for fork, hook in arrivals.items()
        if hook.gradients is not None
    ]


def leaves_below(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors to which a backward pass from `outputs` would give gradients."""
    nodes = (node for node, below in _graph_below(outputs).items() if not below)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    return leaves + [output for output in outputs if output.is_leaf]


def _weight_gradients(fork: Any, arrived: Sequence[Tensor | None], weights: list[Tensor]) -> None:
    edges = [GradientEdge(fork, index) for index, one in enumerate(arrived) if one is not None]
    if edges:
        torch.autograd.backward(edges, [one for one in arrived if one is not None], inputs=weights)


def _graph_below(outputs: Sequence[Tensor]) -> dict[Any, list[Any]]:
    """Each node's children. A node comes after all of them."""
    children: dict[Any, list[Any]] = {}
    stack: list[tuple[Any, list[Any] | None]] = [
        (output.grad_fn, None) for output in outputs if output.grad_fn is not None
    ]
    while stack:
        node, below = stack.pop()
        if below is not None:
            children[node] = below
        elif node not in children:
            below = [child for child, _ in node.next_functions if child is not None]
            stack.append((node, below))
            stack.extend([(child, None) for child in below])
    return children


def _find_forks(
    children: dict[Any, list[Any]], outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[dict[Any, list[Tensor]], list[Tensor]]:
    """Returns the weights of each fork, and those whose gradients I must compute after all."""
    of_inputs = {id(leaf) for leaf in inputs}
    weights_below: dict[Any, list[Tensor]] = {}  # of each node that leads to no input
    routes: dict[Tensor, set[Any]] = {}  # to each weight: forks, and None for an output
    for node, below in children.items():
        if hasattr(node, "variable") and not below:
            if id(node.variable) not in of_inputs:
                weights_below[node] = [node.variable]
            continue
        weights = [weight for child in below for weight in weights_below.get(child, ())]
        if all(child in weights_below for child in below):
            weights_below[node] = list(dict.fromkeys(weights))
        else:
            for weight in weights:
                routes.setdefault(weight, set()).add(node)
    for output in outputs:
        for weight in [output] if output.is_leaf else weights_below.get(output.grad_fn, []):
            routes.setdefault(weight, set()).add(None)

    forks: dict[Any, list[Tensor]] = {}
    urgent = []
    for weight, (route, *others) in routes.items():
        # With two forks, the W of one would run on through the other and count it twice. A function
        # written in Python computes all its gradients whenever it runs.
        if others or route is None or isinstance(route, torch.autograd.function.BackwardCFunction):
            urgent.append(weight)
        else:
            forks.setdefault(route, []).append(weight)
    return forks, urgent
