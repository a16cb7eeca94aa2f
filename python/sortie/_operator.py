"""What a user says about a Python task, and what the task can ask about its call."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from sortie._arrays import dtype_name
from sortie._errors import Error, InputError


@dataclass(frozen=True, init=False)
class TensorType:
    """A dtype, as the job format, NumPy or PyTorch names it, and a shape. -1 is the batch."""

    dtype: str
    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: Sequence[int]) -> None:
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "shape", tuple(map(operator.index, shape)))


Types = TensorType | Sequence[TensorType]


@dataclass(frozen=True)
class Operator:
    """A callable as an op, with more said about it than a bare callable can say.

    It is called with one read-only NumPy view for each input, and the op's attributes as keywords.
    It returns a tensor of any library that has DLPack, or a tuple of them. A source is called with
    the number of rows that it may emit, and ends the stream with None or StopIteration.

    Attributes:
        returns: The outputs' types, or a function from the inputs' types to them. By default they
            are probed, by calling a copy of `function`. A source must state them.
        gradient: Called as `gradient(inputs, outputs, output_gradients)`, with three tuples.
            Returns the gradient of each input, or None for one that has none.
        changes_rows: It may return fewer rows than it gets.
        in_place: It also gets `out=`, the outputs' planned memory, and writes there.
        convert: Makes the tensors that it gets from DLPack, as `torch.from_dlpack` does. That is
            the default for an `nn.Module` and for PyTorch's own functions.
        stateless: Nothing that it keeps changes its results, so checkpoints may pass over it.
            Otherwise they hold what its `state_dict()` returns, for its `load_state_dict()`, and a
            run does not resume if a callable without those has changed.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    returns: Types | Callable[..., Types] | None = None
    gradient: Callable[..., Any] | None = None
    changes_rows: bool = False
    in_place: bool = False
    convert: Callable[[Any], Any] | None = None
    stateless: bool = False

    def __post_init__(self) -> None:
        for name in ("function", "gradient", "convert"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "function"):
                raise InputError(f"an Operator's {name} must be callable, not {value!r:.80}.")
        torch = sys.modules.get("torch")
        if self.convert is None and torch is not None and _belongs_to(torch, self.function):
            object.__setattr__(self, "convert", torch.from_dlpack)


def _belongs_to(torch: Any, function: Callable[..., Any]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package == "torch" or isinstance(
        getattr(function, "__self__", function), torch.nn.Module
    )


class Context(NamedTuple):
    step: int  # from 1; 0 while shapes are probed
    first_row: int  # of this micro-batch, counting the rows of all steps and replicas
    rows: int
    rank: int


class _Current(threading.local):
    call: tuple[int, int, int, int] | None = None
    questions = 0  # calls of context()


current = _Current()


def context() -> Context:
    """Where in the run the calling Python task is."""
    if current.call is None:
        raise Error("sortie.context() works only inside a Python task's function.")
    current.questions += 1
    return Context(*current.call)
