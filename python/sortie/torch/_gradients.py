"""A rank's gradients, from the start of a step to the optimizer."""

import torch
from torch import Tensor

from sortie._errors import InputError
from sortie.torch._links import alias
from sortie.torch._placement import Placement
from sortie.torch._weights import Weight, real_elements


class _Shared:
    """Gradients that ranks sum, in one flat buffer into which autograd adds.

    It ends with a number for each parameter: how many of its copies the step did not use. One that
    nobody used must have no gradient, or the optimizer would decay it.
    """

    def __init__(self, weights: list[Weight], placement: Placement, device: torch.device) -> None:
        self.parameters = [weight.own for weight in weights if weight.own is not None]
        self._indices = {parameter: index for index, parameter in enumerate(self.parameters)}
        self.counted = placement.replica == 0 and weights[0].stages[0] == placement.stage
        self._copies = placement.copies_of(weights[0].stages)
        dtype = torch.float64 if weights[0].wide else torch.float32
        self._flat = torch.zeros(_elements_of(weights), dtype=dtype, device=device)
        self._unused = self._flat[-len(weights) :]
        self._versions: list[int] = []
        self.views: list[Tensor] = []
        offset = 0
        for parameter in self.parameters:
            strides = torch.empty_like(parameter, device="meta").stride()
            kind, first = (
                (dtype.to_complex(), offset // 2) if parameter.is_complex() else (dtype, offset)
            )
            self.views.append(alias(self._flat, kind, first, tuple(parameter.shape), strides))
            offset += _room_for(real_elements(parameter))

    def begin(self) -> None:
        self._flat.zero_()
        self._versions = [view._version for view in self.views]
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view if parameter.dtype == view.dtype else None

    def complete(self) -> int:
        """Returns the buffer's address."""
        unused = []
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            gradient = parameter.grad
            if gradient is not None and gradient is not view:
                view.copy_(gradient.to_dense())
            elif view._version == self._versions[index]:
                unused.append(index)
        for index in unused:
            self._unused[index].fill_(1)
        return int(self._flat.data_ptr())

    def summed(self, parameter: Tensor) -> Tensor | None:
        index = self._indices[parameter]
        return None if self._unused[index] == self._copies else self.views[index]

    def keep(self, parameter: Tensor) -> None:
        index = self._indices[parameter]
        if parameter.grad is None:
            self.views[index].zero_()
            self._unused[index].fill_(self._copies)
        else:
            self.views[index].copy_(parameter.grad)

    def hand_back(self) -> None:
        for parameter, view, unused in zip(
            self.parameters, self.views, self._unused.tolist(), strict=True
        ):
            parameter.grad = None if unused == self._copies else view.to(parameter.dtype)


class Gradients:
    def __init__(self, weights: list[Weight], placement: Placement, device: torch.device) -> None:
        groups: dict[tuple[tuple[int, ...], bool], list[Weight]] = {}
        self._private = []
        self._frozen = []  # which ranks would have to share if they were trained
        for weight in weights:
            shared = placement.copies_of(weight.stages) > 1
            if shared and weight.trained:
                groups.setdefault((tuple(weight.chunks), weight.wide), []).append(weight)
            elif weight.own is not None and shared:
                self._frozen.append((weight.names[0], weight.own))
            elif weight.own is not None:
                self._private.append(weight.own)
        # As the Plan takes them, alike on all ranks.
        self.sizes = [
            (list(chunks), _elements_of(group), wide) for (chunks, wide), group in groups.items()
        ]
        self._shared = {
            index: _Shared(group, placement, device)
            for index, group in enumerate(groups.values())
            if group[0].own is not None
        }
        self._holders = {one: held for held in self._shared.values() for one in held.parameters}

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

    def complete(self, index: int) -> int:
        return self._shared[index].complete()

    def summed(self, parameter: Tensor) -> Tensor | None:
        """Over all micro-batches and copies."""
        shared = self._holders.get(parameter)
        return parameter.grad if shared is None else shared.summed(parameter)

    def keep(self, parameter: Tensor) -> None:
        """What a hook has left in its `grad` takes the place of the sum."""
        if shared := self._holders.get(parameter):
            shared.keep(parameter)

    def squared_norm(self) -> Tensor | None:
        """Of this rank's part, in which each parameter of the model counts once."""
        counted = self._private_values()
        counted += [view for one in self._shared.values() if one.counted for view in one.views]
        if not counted:
            return None
        return torch.stack(torch._foreach_norm(counted)).double().square().sum()

    def scale(self, factor: float) -> None:
        """Leaves them as the optimizer expects them."""
        values = self._private_values()
        values += [view for shared in self._shared.values() for view in shared.views]
        if values and factor != 1:
            torch._foreach_mul_(values, factor)
        for shared in self._shared.values():
            shared.hand_back()

    def _private_values(self) -> list[Tensor]:
        values = []
        for parameter in self._private:
            gradient = parameter.grad
            if gradient is not None and gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
                gradient = gradient.values()
            if gradient is not None:
                values.append(gradient)
        return values


def _room_for(elements: int) -> int:
    """Kernels that take many tensors are fastest if each is aligned."""
    return -(-elements // 16) * 16


def _elements_of(weights: list[Weight]) -> int:
    return sum(_room_for(weight.elements) for weight in weights) + len(weights)
