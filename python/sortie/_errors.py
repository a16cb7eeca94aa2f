"""The exceptions. The extension raises those that C++ has under the same name."""

import traceback


class Error(Exception):
    """Any error of Sortie's."""


class InputError(Error, ValueError):
    """A job, an option or a file is wrong, and nothing ran."""


class RunError(Error, RuntimeError):
    """A run started and failed. The message names the rank that failed first."""


class PeerFailure(RunError):
    """Another rank failed first."""


class Stopped(RunError):
    """A signal asked the run to end early, and nothing went wrong."""


for _public in (Error, InputError, RunError, PeerFailure, Stopped):
    _public.__module__ = "sortie"


def describe(error: BaseException) -> str:
    """A line that sums up the error, and then its traceback."""
    summary = traceback.TracebackException.from_exception(error)
    line = type(error).__qualname__
    if message := str(summary).partition("\n")[0]:
        line += f": {message}"
    text = f"{line}\n{''.join(summary.format()).rstrip()}"
    return text.encode(errors="backslashreplace").decode()
