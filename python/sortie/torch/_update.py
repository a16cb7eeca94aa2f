"""A rank's gradients, from the start of a step to the optimizer's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sortie._errors import InputError
from sortie.torch._links import alias
from sortie.torch._randomness import Randomness
from sortie.torch._setup import Placement
from sortie.torch._weights import Weight

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _Shared:
    """Gradients that the carrier sums, in its own memory, into which autograd adds.

    They end with a number for each parameter: how many of its copies the step did not use. One that
    nobody used must have no gradient, or the optimizer would decay it.
    """

    def __init__(self, weights: list[Weight], placement: Placement, flat: Tensor) -> None:
        self._flat, self._unused = flat, flat[-len(weights) :]
        self._copies = placement.copies_of(weights[0].stages)
        self.counted = placement.replica == 0 and weights[0].stages[0] == placement.stage
        self.views: dict[nn.Parameter, Tensor] = {}
        self._versions: list[int] = []
        offset = 0
        for weight in weights:
            own = weight.own
            assert own is not None
            dtype = flat.dtype.to_complex() if own.is_complex() else flat.dtype
            first = offset * flat.itemsize // dtype.itemsize
            strides = torch.empty_like(own, device="meta").stride()
            self.views[own] = alias(flat, dtype, first, tuple(own.shape), strides)
            offset += _room_for(weight)

    def begin(self) -> None:
        self._flat.zero_()
        self._versions = [view._version for view in self.views.values()]
        for parameter, view in self.views.items():
            parameter.grad = view if parameter.dtype == view.dtype else None

    def complete(self) -> None:
        for index, (parameter, view) in enumerate(self.views.items()):
            if parameter.grad is not None and parameter.grad is not view:
                view.copy_(parameter.grad.to_dense())
            elif view._version == self._versions[index]:
                self._unused[index].fill_(1)

    def call_hooks(self, parameter: nn.Parameter, call: Callable[[Tensor], None]) -> None:
        """What they leave in its `grad` takes the place of the sum."""
        view = self.views[parameter]
        unused = self._unused[next(n for n, one in enumerate(self.views) if one is parameter)]
        if unused != self._copies:
            call(view)
            view.copy_(0 if parameter.grad is None else parameter.grad)
            unused.fill_(self._copies if parameter.grad is None else 0)

    def hand_back(self) -> None:
        for (one, view), unused in zip(self.views.items(), self._unused.tolist(), strict=True):
            one.grad = None if unused == self._copies else view.to(one.dtype)


class Update:
    def __init__(
        self,
        weights: list[Weight],
        placement: Placement,
        optimizer: torch.optim.Optimizer,
        randomness: Randomness,
        clip_norm: float | None,
    ) -> None:
        self.clip_norm = None if clip_norm is None else float(clip_norm)  # the carrier's to apply
        self._placement, self.optimizer, self._randomness = placement, optimizer, randomness
        self._numbers = {one.own: n for n, one in enumerate(weights) if one.own is not None}
        self._private = []
        self._frozen = []  # which ranks would have to share if they were trained
        groups: dict[tuple[tuple[int, ...], bool], list[Weight]] = {}
        for weight in weights:
            shared = placement.copies_of(weight.stages) > 1
            if shared and weight.trained:
                groups.setdefault((tuple(weight.chunks), weight.wide), []).append(weight)
            elif weight.own is not None and shared:
                self._frozen.append((weight.names[0], weight.own))
            elif weight.own is not None:
                self._private.append(weight.own)
        self._groups = list(groups.values())
        # Each group is one parameter of the Plan.
        self.sizes = [
            (list(chunks), sum(map(_room_for, group)) + len(group), wide)
            for (chunks, wide), group in groups.items()
        ]
        self._shared: dict[int, _Shared] = {}
        self._held: dict[nn.Parameter, list[dict[int, Any]]] = {}  # their hooks, during a step

    def connect(self, memory: Mapping[int, Any]) -> None:
        """Takes the gradients of this rank's groups, through DLPack."""
        for index, flat in memory.items():
            group = self._groups[index]
            self._shared[index] = _Shared(group, self._placement, torch.from_dlpack(flat))

    def disconnect(self) -> None:
        """Or else the model would keep the carrier alive."""
        for parameter in (one for shared in self._shared.values() for one in shared.views):
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        self._shared = {}

    def check_frozen(self) -> None:
        for name, parameter in self._frozen:
            if parameter.requires_grad:
                raise InputError(
                    f'"{name}" was frozen when the Pipeline was made, so the ranks that share it '
                    "do not sum its gradients. Freeze it only after making the Pipeline."
                )

    def begin(self) -> None:
        for parameter in self._private:
            parameter.grad = None
        for shared in self._shared.values():
            shared.begin()
        # Autograd would call them for each micro-batch.
        for parameter in filter(_has_hooks, self._numbers):
            kinds = [getattr(parameter, kind) or {} for kind in _HOOKS]
            self._held[parameter] = [dict(hooks) for hooks in kinds]
            for hooks in kinds:
                hooks.clear()

    def complete(self, index: int) -> None:
        self._shared[index].complete()

    def release_hooks(self) -> None:
        for parameter, kinds in self._held.items():
            for kind, hooks in zip(_HOOKS, kinds, strict=True):
                if hooks:
                    getattr(parameter, kind).update(hooks)
        self._held = {}

    def run_hooks(self) -> bool:
        """A parameter's own see its whole gradient once. Returns whether any has some."""
        held = self._held
        exist = bool(held) or any(map(_has_hooks, self._numbers))
        self.release_hooks()  # first, as a hook may remove itself
        for parameter, kinds in held.items():
            call = functools.partial(self._call_hooks, parameter, kinds)
            if holders := [one for one in self._shared.values() if parameter in one.views]:
                holders[0].call_hooks(parameter, call)
            elif parameter.grad is not None:
                call(parameter.grad)
        return exist

    def squared_norm(self) -> Tensor | float:
        """Of this rank's part, in which each parameter of the model counts once."""
        values = self._values([one for one in self._shared.values() if one.counted])
        return torch.stack(torch._foreach_norm(values)).double().square().sum() if values else 0

    def apply(self, scale: float) -> None:
        self._randomness.enter_update()
        if scale != 1 and (values := self._values(list(self._shared.values()))):
            torch._foreach_mul_(values, scale)
        for shared in self._shared.values():
            shared.hand_back()
        self.optimizer.step()

    def _call_hooks(self, parameter: nn.Parameter, kinds: list[Any], summed: Tensor) -> None:
        self._randomness.enter_hooks(self._numbers[parameter])
        gradient = summed.to(parameter.dtype, copy=True)
        for hook in kinds[0].values():
            if (changed := hook(gradient)) is not None:
                gradient = changed
        parameter.grad = gradient
        for hook in kinds[1].values():
            hook(parameter)

    def _values(self, shared: list[_Shared]) -> list[Tensor]:
        values = []
        for parameter in self._private:
            gradient = parameter.grad
            if gradient is not None and gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
                gradient = gradient.values()
            if gradient is not None:
                values.append(gradient)
        return values + [view for one in shared for view in one.views.values()]


def _has_hooks(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _room_for(weight: Weight) -> int:
    """Kernels that take many tensors are fastest if each is aligned."""
    return -(-weight.elements // 16) * 16
