"""The Python tasks of one job in one process. python/operators.cc calls them."""

import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sortie import _calls
from sortie._arrays import Array
from sortie._calls import TaskError
from sortie._errors import InputError, describe
from sortie._operator import Operator, TensorType, current
from sortie._pickling import dumps
from sortie._probe import BATCH, output_types
from sortie._state import States, has_hooks

PlainType = tuple[str, Sequence[int]]
_LONGEST_SHARED = 8192


@dataclass
class Outline:
    """All that planning needs of an operator, so that only the ranks that run it must load it."""

    has_gradient: bool
    changes_rows: bool
    stateless: bool  # or the job trains nothing, and so has no checkpoints
    has_hooks: bool
    tasks: list[str] = field(default_factory=list)
    is_sink: bool = True
    types: dict[str, list[PlainType]] = field(default_factory=dict)  # by inputs and attributes
    have_rows: list[bool] = field(default_factory=list)


class Tasks:
    def __init__(self, outlines: dict[str, Outline], load: Callable[[], dict[str, Operator]]):
        self._outlines = outlines
        self._load = load
        self._called: dict[str, Operator] = {}
        self._states = States()
        self.rank = 0
        self.failure: BaseException | None = None
        self.traceback = ""
        self.shares_traceback = False
        self.on_failure: Callable[[], object] = lambda: None

    @classmethod
    def of(cls, operators: dict[str, Operator], job: Mapping[str, Any]) -> "Tasks":
        outlines = {
            name: Outline(
                has_gradient=op.gradient is not None,
                changes_rows=op.changes_rows,
                stateless=op.stateless or "optimizer" not in job,
                has_hooks=has_hooks(op),
            )
            for name, op in operators.items()
        }
        for task in job.get("program", {}).get("task", ()):
            for op in task.get("op", ()):
                if outline := outlines.get(op.get("type")):
                    outline.tasks.append(task.get("name", ""))
                    outline.is_sink &= not op.get("outputs")
        return cls(outlines, lambda: operators)

    def __bool__(self) -> bool:
        return bool(self._outlines)

    @cached_property
    def _operators(self) -> dict[str, Operator]:
        return self._load()

    def pack(self) -> tuple[bytes, bytes]:
        """The outlines, and the operators in one piece, so that they still share what they did."""
        operators = self._operators
        functions = [f for op in operators.values() for f in (op.function, op.gradient)]
        try:
            return pickle.dumps(self._outlines), dumps(operators, functions)
        except Exception as error:  # a __reduce__ may raise anything
            raise InputError(
                f"{self._name_unpicklable()} cannot be sent to the ranks: {error}. Let it make "
                "that object in its first call, or start the script with `sortie run SCRIPT.py`."
            ) from None

    def _name_unpicklable(self) -> str:
        for name, op in self._operators.items():
            try:
                dumps(op)
            except Exception:
                return f"the callable of task {self._outlines[name].tasks[0]!r}"
        return "a Python task"

    def finish(self) -> dict[str, list[Any]]:
        """Calls finish() of each callable that has run here and has one."""
        values: dict[int, Any] = {}
        finished: dict[str, list[Any]] = {}
        for name, op in self._called.items():
            if not callable(finish := getattr(op.function, "finish", None)):
                continue
            if id(op.function) not in values:
                values[id(op.function)] = finish()
            for task in dict.fromkeys(self._outlines[name].tasks):
                finished.setdefault(task, []).append(values[id(op.function)])
        return finished

    def outlines(self) -> list[tuple[str, bool, bool, bool, bool]]:
        return [
            (name, o.has_gradient, o.changes_rows, o.stateless, o.has_hooks)
            for name, o in self._outlines.items()
        ]

    def shapes(
        self, name: str, inputs: Sequence[PlainType], attributes: Mapping[str, Any]
    ) -> list[PlainType]:
        outline = self._outlines[name]
        if outline.is_sink:
            return []
        key = repr((inputs, attributes))
        if key not in outline.types:
            given = [TensorType(*plain) for plain in inputs]
            types = output_types(self._operators[name], given, attributes)
            outline.types[key] = [(kind.dtype, kind.shape) for kind in types]
            outline.have_rows = [kind.shape[:1] == (BATCH,) for kind in types]
        return outline.types[key]

    def forward(
        self,
        name: str,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        attributes: Mapping[str, Any],
        step: int,
        first_row: int,
        rows: int,
    ) -> tuple[int, bool]:
        """Returns the rows emitted, and whether the stream has ended."""
        # Few functions expect a tensor without rows.
        if rows == 0 and _is_idle(inputs, outputs):
            return 0, False
        op = self._called.get(name) or self._begin(name)
        have_rows = self._outlines[name].have_rows
        questions = current.questions
        outer, current.call = current.call, (step, first_row, rows, self.rank)
        try:
            emitted = _calls.forward(op, inputs, outputs, attributes, rows, have_rows)
        finally:
            current.call = outer
        if not inputs and current.questions == questions:
            self._states.note_blind_source(name)
        if emitted is not None:
            return emitted, False
        for output in outputs:
            output.fill(0)
        return 0, True

    def backward(
        self,
        name: str,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        output_gradients: Sequence[Array],
        input_gradients: Sequence[Array],
        attributes: Mapping[str, Any],
    ) -> None:
        if any(output.size for output in outputs):
            tensors = (inputs, outputs, output_gradients)
            _calls.backward(self._operators[name], tensors, input_gradients, attributes)

    def save_state(self, name: str) -> bytes | str | None:
        return self._states.save(name, self._operators[name], self.rank)

    def load_state(self, name: str, saved: bytes) -> None:
        self._states.load(name, self._begin(name), saved)

    def _begin(self, name: str) -> Operator:
        op = self._called[name] = self._operators[name]
        if not self._outlines[name].stateless:
            self._states.begin(name, op)
        return op

    def note_failure(self, error: BaseException) -> str:
        """Keeps what a call raised, and sums it up in a line."""
        self.failure = error.__cause__ if isinstance(error, TaskError) else error
        self.traceback = ""
        line = str(error)
        if self.failure is not None:
            _drop_own_frames(self.failure)
            summary, _, self.traceback = describe(self.failure).partition("\n")
            line = line if isinstance(error, TaskError) else summary
        if self.shares_traceback and self.traceback:
            line, self.traceback = f"{line}\n{self.traceback[-_LONGEST_SHARED:]}", ""
        self.on_failure()
        return line


def _is_idle(inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    reads_nothing = not inputs or any(tensor.size == 0 for tensor in inputs)
    return reads_nothing and all(tensor.size == 0 for tensor in outputs)


def _drop_own_frames(error: BaseException) -> None:
    entry = error.__traceback__
    for frame, _ in traceback.walk_tb(entry):
        if entry is None or entry.tb_next is None or frame.f_globals.get("__package__") != "sortie":
            break
        entry = entry.tb_next
    error.__traceback__ = entry
