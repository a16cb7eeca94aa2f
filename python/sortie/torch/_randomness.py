"""Random numbers that follow from a seed and a step, and leave the script's generators alone.

A stage that drew from the script's would move only its own rank's, and the ranks' next batches
would differ. Kernels know only the global generators, so these are borrowed and then put back.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from sortie.torch._setup import Placement
from sortie.torch._trees import map_leaves


class Randomness:
    """A stream is one micro-batch's visit to one place, such as a layer."""

    def __init__(self, seed: int, placement: Placement) -> None:
        self.seed = seed
        self.evaluations = 0  # since the last step, so that each draws anew
        self._replica, self._stage = placement.replica, placement.stage
        self._first_part = placement.replica * placement.micro_batches
        self._key = self._own_key = 0
        self._generators: tuple[torch.Generator, ...] = ()

    @contextlib.contextmanager
    def round(self, step: int, training: bool) -> Iterator[None]:
        self._key = _key_of(self.seed, step, -1 if training else self.evaluations)
        self._own_key = _key_of(self._key, self._stage)
        self._generators = _torch_generators()
        with borrowed_generators():
            # Too slow to seed for each layer.
            _seed_python(_key_of(self._own_key, self._replica))
            yield

    def enter(self, place: int, micro_batch: int) -> None:
        # The CPU's generator takes only the low 32 bits. An odd stride keeps those apart.
        seed = self._key + place * 0x9E3779B1 + self._first_part + micro_batch
        for generator in self._generators:
            generator.manual_seed(seed)

    def enter_hooks(self, weight: int) -> None:
        """Alike for all copies of the weight, which would otherwise drift apart."""
        seed_generators(_key_of(self._key, "hooks", weight))

    def enter_update(self) -> None:
        """Alike on all replicas."""
        seed_generators(self._own_key)


def generator_states() -> dict[str, Any]:
    """In types that a file can hold."""
    states = _states()
    return {**states, "numpy": map_leaves(_as_list, states["numpy"])}


def set_generator_states(states: Mapping[str, Any]) -> None:
    for generator, state in zip(_torch_generators(), states["torch"], strict=False):
        generator.set_state(state)
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    states = _states()
    try:
        yield
    finally:
        set_generator_states(states)


def seed_generators(seed: int) -> None:
    for generator in _torch_generators():
        generator.manual_seed(seed)
    _seed_python(seed)


def _seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)


def _states() -> dict[str, Any]:
    return {
        "torch": [generator.get_state() for generator in _torch_generators()],
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }


def _torch_generators() -> tuple[torch.Generator, ...]:
    """Only the rank's own GPU, so that the states suit a rank that has another."""
    if not torch.cuda.is_initialized():
        return (torch.default_generator,)
    return torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _key_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")
