"""Runs a command that supervises ranks, as a child that cannot outlive the calling thread."""

import codecs
import os
import select
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from sortie import _native
from sortie._errors import Error, InputError, RunError, Stopped

# From the extension, which an editable install keeps apart from this file.
COMMAND = Path(_native.__file__).parent / "bin" / "sortie"

_ERRORS: dict[int, type[Error]] = {2: InputError, 75: Stopped}
_PREFIX = "sortie: "
_KEPT_LETTERS = 16384
_POLL_S = 0.1
_TIME_TO_LEAVE_S = 5
_OUTER_DESCRIPTORS = ("SORTIE_LISTENER_FD", "SORTIE_LAST_WORDS_FD")


class _Child:
    """Its standard error passes through sys.stderr, where a notebook or pytest expects it."""

    def __init__(self, arguments: Sequence[bytes], variables: Mapping[str, str], output: int):
        environment = {**variables, **os.environ}
        entries = [f"{k}={v}" for k, v in environment.items() if k not in _OUTER_DESCRIPTORS]
        self._reader, writer = os.pipe()
        try:
            self._pid = _native.spawn(arguments, list(map(os.fsencode, entries)), output, writer)
        except BaseException:
            os.close(self._reader)
            raise
        finally:
            os.close(writer)
        self._poll = select.poll()
        self._poll.register(self._reader)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._open = True
        self.status: int | None = None
        self.tail = "\n"

    def wait(self, seconds: float = float("inf")) -> None:
        # A task's own child may hold the pipe open, so its end is no sure sign.
        deadline = time.monotonic() + seconds
        while self.status is None and time.monotonic() < deadline:
            if self._open:
                self._relay(_POLL_S)
            else:
                time.sleep(0.001)  # it is on its way out
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid != 0:
                self.status = os.waitstatus_to_exitcode(status)
        self._relay(0)

    def _relay(self, seconds: float) -> None:
        if not self._open or not self._poll.poll(seconds * 1000):
            return
        chunk = os.read(self._reader, 1 << 20)
        self._open = bool(chunk)
        text = self._decoder.decode(chunk)
        self.tail = (self.tail + text)[-_KEPT_LETTERS:]
        if text and sys.stderr is not None:
            sys.stderr.write(text)
            sys.stderr.flush()

    def send(self, number: int) -> None:
        if self.status is None:
            os.kill(self._pid, number)

    def close(self) -> None:
        try:
            self.send(signal.SIGHUP)  # it kills its ranks, and waits for them
            self.wait(_TIME_TO_LEAVE_S)
        finally:
            if self.status is None:
                self.send(signal.SIGKILL)
                os.waitpid(self._pid, 0)
            os.close(self._reader)


def run_child(
    arguments: Sequence[bytes],
    *,
    variables: Mapping[str, str],
    output: int = -1,
    saves: bool = False,
) -> None:
    """Raises what the command said last, if it fails. If it `saves`, Ctrl-C lets it do that first.

    `variables` are defaults for its environment, and `output` replaces its standard output.
    """
    child = _Child(arguments, variables, output)
    try:
        child.wait()
    except KeyboardInterrupt:
        if saves:
            child.send(signal.SIGUSR1)
            child.wait()
        raise
    finally:
        child.close()
    if child.status == 0:
        return
    # A task's own message may hold the prefix, and its output may lack a last line end.
    prefix = f"\n{_PREFIX}" if f"\n{_PREFIX}" in child.tail else _PREFIX
    _, found, words = child.tail.rpartition(prefix)
    if child.status is None or child.status < 0:
        raise RunError(f"the launcher was killed by signal {-(child.status or 0)}.")
    if not found:
        words = f"the launcher exited with status {child.status}.\n{words}"
    raise _ERRORS.get(child.status, RunError)(words.strip())
