"""Runs a job as the one rank that a launcher has made of this script."""

import contextlib
import io
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from sortie import _native
from sortie._errors import Error, InputError, PeerFailure, Stopped
from sortie._staging import Staged


def script_options() -> dict[str, Any]:
    """The flags of `sortie run SCRIPT.py`, which override the script's own options."""
    flags = _native.script_flags() or {}
    return {flag.removeprefix("--").replace("-", "_"): value for flag, value in flags.items()}


def ending_of(error: BaseException) -> _native.Ending:
    if isinstance(error, PeerFailure):
        return _native.Ending.FOLLOWED
    if isinstance(error, Stopped):
        return _native.Ending.STOPPED
    return _native.Ending.BAD_INPUT if isinstance(error, InputError) else _native.Ending.FAILED


def show_once(
    error: BaseException, show: Callable[[], object], send: Callable[[str], bool]
) -> None:
    """Leaves what `show` prints to `sortie run`, which prints that of the first rank to fail."""
    shown = io.StringIO()
    if _native.script_flags() is None:
        show()
    elif not isinstance(error, PeerFailure):
        with contextlib.redirect_stderr(shown):
            show()
    if not send(shown.getvalue().encode(errors="backslashreplace").decode()):
        sys.stderr.write(shown.getvalue())


def run_rank(staged: Staged, options: dict[str, Any], rank: int) -> dict[str, list[Any]]:
    staged.tasks.rank = rank
    # A launcher may end this rank before it has printed, so every rank gets the traceback.
    staged.tasks.shares_traceback = True
    try:
        staged.request("run", options).run_launched_rank(staged.tasks)
    except Error as error:
        _tell_launcher_if_uncaught(rank, error)
        raise
    return staged.tasks.finish()


def _tell_launcher_if_uncaught(rank: int, failure: Error) -> None:
    """`sortie run` would otherwise blame whichever rank happens to exit first."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, where: TracebackType | None) -> None:
        if error is not failure:
            show(kind, error, where)
            return
        show_once(
            error,
            lambda: show(kind, error, where),
            lambda shown: _native.send_last_words(rank, ending_of(error), str(error), shown),
        )

    sys.excepthook = hook
