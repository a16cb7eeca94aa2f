"""Sortie runs one program across many processes and devices. docs/python.md is the manual."""

import importlib
from typing import TYPE_CHECKING

from sortie._errors import Error, InputError, PeerFailure, RunError, Stopped
from sortie._job import Job, Task, load
from sortie._native import __version__
from sortie._operator import Context, Operator, TensorType, context
from sortie._result import Result
from sortie._run import check, generate, run, verify

__all__ = [
    "Context",
    "Error",
    "InputError",
    "Job",
    "Operator",
    "PeerFailure",
    "Result",
    "RunError",
    "Stopped",
    "Task",
    "TensorType",
    "__version__",
    "check",
    "context",
    "generate",
    "load",
    "run",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These two need large libraries, so they load on first use."""
        if name in ("hf", "torch"):
            return importlib.import_module(f"sortie.{name}")
        raise AttributeError(f"module 'sortie' has no attribute {name!r}")
