"""A parameter's own hooks see its whole gradient once, as in one process."""

from typing import Any

import torch
from torch import nn

from sortie.torch._gradients import Gradients
from sortie.torch._randomness import Randomness
from sortie.torch._weights import Weight

_KINDS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class WeightHooks:
    def __init__(self, weights: list[Weight]) -> None:
        self._own = [(number, one.own) for number, one in enumerate(weights) if one.own is not None]
        self._held: list[tuple[int, nn.Parameter, list[dict[int, Any]]]] = []

    def exist(self) -> bool:
        return bool(self._held) or any(_has_hooks(one) for _, one in self._own)

    def hold(self) -> None:
        """Autograd would call them for each micro-batch."""
        for number, parameter in self._own:
            if _has_hooks(parameter):
                kinds = [getattr(parameter, kind) or {} for kind in _KINDS]
                self._held.append((number, parameter, [dict(hooks) for hooks in kinds]))
                for hooks in kinds:
                    hooks.clear()

    def release(self) -> None:
        for _, parameter, kinds in self._held:
            for kind, hooks in zip(_KINDS, kinds, strict=True):
                if hooks:
                    getattr(parameter, kind).update(hooks)
        self._held = []

    def run(self, gradients: Gradients, randomness: Randomness) -> None:
        held = self._held
        self.release()  # first, as a hook may remove itself
        for number, parameter, (of_gradient, of_parameter) in held:
            if (summed := gradients.summed(parameter)) is None:
                continue
            randomness.enter_hooks(number)
            gradient = summed.to(parameter.dtype, copy=True)
            with torch.no_grad():
                for hook in of_gradient.values():
                    if (changed := hook(gradient)) is not None:
                        gradient = changed
                parameter.grad = gradient
                for hook in of_parameter.values():
                    hook(parameter)
                gradients.keep(parameter)


def _has_hooks(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
