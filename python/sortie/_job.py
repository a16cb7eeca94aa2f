"""Builds, loads and saves jobs. A tensor is its name."""

import json
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from sortie import _native
from sortie._errors import InputError
from sortie._files import PathLike, replacing
from sortie._message import Message, from_json_mapping
from sortie._operator import Operator

Function = Operator | Callable[..., Any]
_FORMS = {".json": "json", ".pb": "binary", ".binpb": "binary", ".bin": "binary"}


def _attribute(name: str, value: Any) -> dict[str, Any]:
    kinds = {"b": (bool, np.bool_), "i": numbers.Integral, "f": numbers.Real, "s": str}
    for field, kind in kinds.items():
        if isinstance(value, kind):  # type: ignore[arg-type]
            return {"name": name, field: value}
    raise InputError(f"attribute {name!r} must be a number, a bool or a str, not {value!r:.80}.")


class Task(Message):
    """The unit of placement, from `Job.task`. Its list of ops is `task["op"]`."""

    __slots__ = ("_functions",)
    _functions: dict[str, Function]

    def __init__(self, type_name: str, fields: Mapping[str, Any]) -> None:
        super().__init__(type_name, fields)
        self._functions = {}

    @overload
    def op(
        self, kind: str | Function, /, *inputs: str, outputs: str | None = None, **attributes: Any
    ) -> str: ...

    @overload
    def op(
        self,
        kind: str | Function,
        /,
        *inputs: str,
        outputs: int | list[str] | tuple[str, ...],
        **attributes: Any,
    ) -> tuple[str, ...]: ...

    def op(
        self,
        kind: str | Function,
        /,
        *inputs: str,
        outputs: str | int | Sequence[str] | None = None,
        **attributes: Any,
    ) -> str | tuple[str, ...]:
        """Appends an op, and returns the name of its output.

        `kind` is an operator's name, any callable, or an `Operator`. `outputs` is a name; or a list
        of names or a count, and then a tuple is returned. A sink has `outputs=0`.
        """
        if not isinstance(kind, str | Operator) and not callable(kind):
            raise InputError(f"an op needs an operator's name or a callable, not {kind!r:.80}.")
        stem = f"{self.name}.{_label(kind)}{len(self['op'])}"
        if outputs is None or isinstance(outputs, str):
            names = [stem if outputs is None else outputs]
        elif isinstance(outputs, int):
            names = [f"{stem}.{index}" for index in range(outputs)]
        else:
            names = list(outputs)
        # The prefix keeps a function called `relu` from replacing the built-in operator.
        type_name = kind if isinstance(kind, str) else f"python:{stem}"
        self["op"].add(
            type=type_name,
            inputs=inputs,
            outputs=names,
            attr=[_attribute(name, value) for name, value in attributes.items()],
        )
        if not isinstance(kind, str):
            self._functions[type_name] = kind
        if not inputs and self["type"] is None:
            self["type"] = "SOURCE"
        return names[0] if outputs is None or isinstance(outputs, str) else tuple(names)


Message._classes["Task"] = Task


def _label(kind: str | Function) -> str:
    if isinstance(kind, str):
        return kind
    function = kind.function if isinstance(kind, Operator) else kind
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class Job(Message):
    """A job, with every field of the job format as a keyword and an attribute.

    Relative paths start from the working directory.
    """

    __slots__ = ("_operators",)
    _operators: dict[str, Function]

    def __init__(self, **fields: Any) -> None:
        super().__init__("Job", fields)
        self._operators = {}

    @property
    def operators(self) -> dict[str, Function]:
        """Python callables by the name that ops have as their `type`, as in a job from a file."""
        return self._operators

    def input(self, name: str, shape: Sequence[int], dtype: Any = "float32", **fields: Any) -> str:
        """Declares a column of the data. Its shape starts with -1, the batch."""
        self.program.input.add(name=name, shape=shape, dtype=dtype, **fields)
        return name

    def param(self, name: str, shape: Sequence[int], **fields: Any) -> str:
        """Declares a parameter, with fields such as `split=0` or `init={"normal": 0.02}`."""
        self.program.param.add(name=name, shape=shape, **fields)
        return name

    def task(self, name: str, **fields: Any) -> Task:
        """Appends a task, with fields such as `stage=1` or `type="cond"`."""
        task: Task = self.program.task.add(name=name, **fields)
        return task

    def edge(self, source: Task | str, target: Task | str, **fields: Any) -> None:
        """Adds an edge, or gives a derived one a `buffer` or a `delay`."""
        from_, to = (end.name if isinstance(end, Task) else end for end in (source, target))
        self.program.edge.add(from_=from_, to=to, **fields)

    def loss(self, *tensors: str) -> None:
        """Adds these to the loss."""
        self.program.loss = [*self.program.loss, *tensors]

    def fetch(self, *tensors: str) -> None:
        """Makes these the outputs of a job without an optimizer."""
        owner = self.model if self.model.path is not None else self.program
        owner.fetch = [*owner.fetch, *tensors]

    def save(self, path: PathLike) -> None:
        """Writes the job as text, JSON or binary, by the name's ending, and without its callables.

        Relative paths are rewritten to start from the file's folder.
        """
        target = Path(path)

        def from_target(file: str) -> str:
            if os.path.isabs(file):
                return file
            place = Path(file).parent.resolve() / Path(file).name
            return os.path.relpath(place, target.parent.resolve())

        encoded = encode(self.to_dict(), _FORMS.get(target.suffix.lower(), "text"), from_target)
        with replacing(target) as file:
            file.write(encoded)

    def __str__(self) -> str:
        return encode(self.to_dict(), "text", str).decode()


def encode(fields: dict[str, Any], form: str, move_path: Callable[[str], str]) -> bytes:
    # Protobuf's JSON has NaN and Infinity in quotes.
    quoted = json.loads(json.dumps(fields), parse_constant=str)
    return _native.encode_job(json.dumps(quoted), form, move_path)


def operators_of(job: Job) -> dict[str, Operator]:
    """Those that its ops use."""
    functions = dict(job.operators)
    tasks = [task for task in job.program.task if isinstance(task, Task)]
    for task in tasks:
        functions |= task._functions
    used = {op.get("type") for task in job.program.to_dict().get("task", ()) for op in ops_of(task)}
    return {
        name: function if isinstance(function, Operator) else Operator(function)
        for name, function in functions.items()
        if name in used
    }


def ops_of(task: dict[str, Any]) -> list[dict[str, Any]]:
    ops: list[dict[str, Any]] = task.get("op", [])
    return ops


def load(path: PathLike) -> Job:
    """Reads a job in text, JSON or binary form, and makes its paths absolute."""
    return Job(**from_json_mapping("Job", json.loads(_native.load_job(path))))
