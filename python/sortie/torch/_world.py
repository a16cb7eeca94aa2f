"""The ranks of a script: how they meet outside a round, and how they end together."""

import atexit
import contextlib
import functools
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any

import torch

from sortie import _native
from sortie._errors import Error, InputError, PeerFailure, RunError, describe
from sortie._launched import ending_of, show_once
from sortie._native import Call


class World:
    """Every rank must make the same calls, and within each the same meetings."""

    def __init__(self, outline: _native.ChainOutline) -> None:
        script = script_rank()
        self.rank, self.size = script.rank, script.world_size
        self.native = _native.World(script, outline)
        # By their Pipeline's number: a weak reference to the owner, and what ends the carrier.
        self.carriers: dict[int, tuple[Callable[[], object], Callable[[], None]]] = {}
        self.pipelines = 0
        self.place = ""  # of the exception that is on its way out of a call
        self._process = os.getpid()
        self._over = False
        self._meetings = 0
        self._refusal: Error | None = None

    @contextlib.contextmanager
    def call(self, doing: str, kind: Call = Call.HOUSEKEEPING) -> Iterator[None]:
        """An exception in the block fails all ranks, unless it is a refusal."""
        self._meetings = 0
        self.native.enter(doing, kind)
        try:
            yield
        except BaseException as error:
            if error is not self._refusal:
                self.fail(error)
            raise
        finally:
            self._refusal = None
            self.native.leave()

    def refusal(self, message: str) -> Error:
        """An error that every rank raises at this point, so that all may go on."""
        self._refusal = InputError(message)
        return self._refusal

    def first(self, problem: str | None) -> str | None:
        """That of the lowest rank which has one."""
        return next(filter(None, self.all_gather(problem)), None)

    def agree(self, problem: str | None) -> None:
        """Raises on every rank if any has a problem."""
        if found := self.first(problem):
            raise self.refusal(found)

    def fail(self, error: BaseException) -> None:
        place, self.place = self.place, ""
        if self._over:
            return
        self._over = True
        if isinstance(error, PeerFailure):
            return
        cause = _cause_of(error)
        if not isinstance(error, RunError) and hasattr(error, "add_note"):
            error.add_note(f"Raised on rank {self.rank}{', in ' if place else ''}{place}.")
        try:
            self.native.fail(f"{place}: {cause}" if place else cause)
        except PeerFailure as first:
            if isinstance(error, RunError):  # a link that the other's end broke
                raise first from None

    def post(self, ranks: Iterable[int], tag: str, value: object) -> None:
        encoded = encode(value)
        for rank in ranks:
            self.native.post(rank, tag, encoded)

    def collect(self, rank: int, tag: str) -> Any:
        return decode(self.native.collect(rank, tag))

    def all_gather(self, value: object) -> list[Any]:
        tag = self._next_meeting()
        if self.rank != 0:
            self.post([0], tag, value)
            return list(self.collect(0, tag))
        others = range(1, self.size)
        values = [value, *(self.collect(rank, tag) for rank in others)]
        if others:
            self.post(others, tag, values)
        return values

    def share(self, source: int, readers: Iterable[int], make: Callable[[], object]) -> Any:
        """Gives the source and the readers what `make` returns on the source."""
        tag = self._next_meeting()
        others = [rank for rank in readers if rank != source]
        if self.rank in others:
            value = self.collect(source, tag)
            self.native.post(source, f"receipt of {tag}", b"")
            return value
        if self.rank != source:
            return None
        value = make()
        if others:
            self.post(others, tag, value)
        for rank in others:  # or else a whole model could pile up on its way
            self.native.collect(rank, f"receipt of {tag}")
        return value

    def close_carriers(self, numbers: Iterable[int]) -> None:
        for number in sorted(self.carriers.keys() & numbers):
            _, finish = self.carriers.pop(number)
            finish()
            self.all_gather(None)  # no link may close while a peer still uses it

    def close_forgotten_carriers(self) -> None:
        forgotten = [number for number, (owner, _) in self.carriers.items() if owner() is None]
        self.close_carriers(set(forgotten).intersection(*self.all_gather(forgotten)))

    def end(self) -> None:
        """Waits for the others, since a rank that simply left would count as dead."""
        if self._over or os.getpid() != self._process:
            return
        try:
            with self.call("has ended its script", Call.END):
                self.all_gather(None)
                self.close_carriers(list(self.carriers))
                self.native.finish()
        except Error as error:
            if not _send_last_words(error, ""):
                print(f"sortie: {error}", file=sys.stderr)
                _native.fail_at_exit()
        self._over = True

    def _next_meeting(self) -> str:
        self._meetings += 1
        return f"meeting {self._meetings}"


def encode(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def decode(encoded: bytes) -> Any:
    return torch.load(io.BytesIO(encoded), map_location="cpu", weights_only=True)


def launched() -> bool:
    """By `sortie run`."""
    return _native.script_flags() is not None


_shared: list[World] = []  # at most one


def join(outline: _native.ChainOutline, pipeline: object) -> World:
    """Ranks join once, but a lone rank's Pipelines need not fail together."""
    if script_rank().world_size == 1:
        world = World(outline)
        weakref.finalize(pipeline, world.end)
        return world
    if not _shared:
        _shared.append(World(outline))
        atexit.register(lambda: _shared.pop().end())
    return _shared[0]


@functools.cache
def script_rank() -> _native.ScriptRank:
    script = _native.ScriptRank()
    sys.excepthook = functools.partial(_end_with_exception, sys.excepthook, os.getpid())
    return script


def _end_with_exception(
    show: Callable[[type[BaseException], BaseException, TracebackType | None], object],
    process: int,
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    if os.getpid() != process:
        show(kind, error, traceback)
        return
    # First, as a launcher that has heard of the failure soon ends all ranks.
    show_once(
        error, lambda: show(kind, error, traceback), functools.partial(_send_last_words, error)
    )
    for world in _shared:
        with contextlib.suppress(PeerFailure):
            world.fail(error)


def _send_last_words(error: BaseException, traceback: str) -> bool:
    return script_rank().send_last_words(ending_of(error), _cause_of(error), traceback)


def _cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else describe(error)
