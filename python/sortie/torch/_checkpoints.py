"""Which of a script's steps go to the carrier's checkpoints, and how it resumes from them."""

import collections
import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sortie import _native
from sortie._errors import Error, InputError, RunError
from sortie.torch._batch import PARTS, Batch, Marks
from sortie.torch._setup import subfolder_of
from sortie.torch._snapshot import Snapshot
from sortie.torch._trees import bytes_in, on_cpu
from sortie.torch._world import World, launched, script_rank

_MOST_OUTPUT_BYTES = 64 << 20  # of eval(), in all
# The script has set these by the time of the load. Other keys may be an optimizer's own state.
_SETTINGS = ("lr", "betas", "momentum", "eps", "weight_decay")
# What a Pipeline writes before its first checkpoint.
_ACCOUNTS = re.compile(
    r"(job\.pbtxt|metrics\.jsonl|timings\.json|trace\.json|report\.html).*"
    r"|checkpoints|pipeline-\d+|lost\+found|\..*"
)

NOT_REPLAYABLE = (
    "a resumed run has not yet reached its checkpoint, so it does not have the weights of this "
    "step. Skip this while `pipe.replaying` is true."
)


class Journal:
    """What a Pipeline's calls returned, so that a resumed script can run from its top.

    The script owns the loop, the data and the schedulers. If it gets the same answers again, all of
    those come to where they were, and the Pipeline has only to load its own state at that point.
    An entry has the steps that were done before, the method, the batch's marks, and the result.
    """

    def __init__(self, saved: Sequence[tuple[Any, ...]], recording: bool) -> None:
        self._entries, self._recording, self._bytes = list(saved), recording, bytes_in(saved)
        self._pending: dict[tuple[Any, ...], collections.deque[tuple[Any, ...]]] = {}
        for entry in saved:
            self._pending.setdefault(entry[:2], collections.deque()).append(entry)

    @property
    def unfinished(self) -> bool:
        """Of the saved entries, the last has yet to be taken."""
        return bool(self._pending)

    def add(self, steps: int, method: str, marks: Marks, result: Any) -> None:
        if self._recording and not self.unfinished:
            size = bytes_in(result)
            fits = self._bytes + size <= _MOST_OUTPUT_BYTES
            self._bytes += size if fits else 0
            self._entries.append((steps, method, marks, on_cpu(result) if fits else None))

    def replay(self, world: World, steps: int, method: str, batch: Batch | None = None) -> Any:
        queue = self._pending.get((steps, method))
        entry = queue.popleft() if queue else None
        if entry is self._entries[-1]:
            self.finish()
        if entry is None or entry[3] is None:
            raise world.refusal(f"{method}() after step {steps}: {NOT_REPLAYABLE}")
        if batch is not None:
            parts = zip(PARTS, entry[2], batch.marks, strict=True)
            other = (part for part, then, now in parts if None not in (then, now) and then != now)
            if part := world.first(next(other, None)):
                raise world.refusal(
                    f"after {steps} steps, {method}() gets other {part} than in the run that saved "
                    "the checkpoint. To resume, a script must make the same batches again. To "
                    "train on other data, give the checkpoint to load()."
                )
        return entry[3]

    def finish(self) -> None:
        self._pending.clear()

    def through_step(self, step: int) -> list[tuple[Any, ...]]:
        """It ends with the call that completed the step."""
        end = len(self._entries)
        while self._entries[end - 1][:2] != (step - 1, "step"):
            end -= 1
        return self._entries[:end]


class Checkpoints:
    """Its methods are parts of a call of the World."""

    def __init__(
        self, world: World, outline: _native.ChainOutline, number: int, snapshot: Snapshot
    ) -> None:
        """`number` counts the script's Pipelines."""
        self._world, self._outline, self._number = world, outline, number
        self._snapshot, self._state = snapshot, snapshot.state
        self.store = _native.ScriptCheckpoints(world.native, outline)
        self.out: str = world.all_gather(outline.out)[0]
        self._carrier: _native.ChainRank
        self._contents: dict[str, Any] = {}  # of the checkpoint that the script is heading for
        self._stepped: tuple[Any, ...] | None = None  # how the last step left the Pipeline
        self._saved = 0  # the step of the newest checkpoint
        self._taken = -1  # the step whose weights the script has asked for
        self._checks_left = 2  # of the disk: an optimizer makes its state in its first step
        self.enabled = outline.saves
        self.resumed_step = 0
        self.journal = Journal((), self.enabled)
        if outline.resume:
            self._open_newest()
        self._beginning = snapshot.generators() if self.enabled else {}

    def connect(self, carrier: _native.ChainRank) -> None:
        """The carrier has locked the folder."""
        self._carrier = carrier
        if self.out and (problem := self.store.claim(self.out, self.resumed_step, lock=False)):
            raise InputError(problem)

    def arrive(self) -> None:
        """The script has come to the checkpoint's step."""
        self._world.native.set_housekeeping(True)
        optimizer = self._state.optimizer
        settings = [{k: one[k] for k in _SETTINGS if k in one} for one in optimizer.param_groups]
        self._snapshot.restore(self._contents)
        self._snapshot.randomness.evaluations = 0
        for group, own in zip(optimizer.param_groups, settings, strict=True):
            group.update(own)
        self._contents, self._stepped, self._saved = {}, self._condition(), self.resumed_step
        self.store.restart_clock()
        if not self._outline.quiet:
            self._say(f"resumed after step {self.resumed_step}.")

    def note_load(self) -> None:
        """A script that has loaded something as new needs no checkpoint."""
        self._saved = 0
        if self.journal.unfinished and self._snapshot.steps >= self.resumed_step:
            self.journal.finish()
            self._contents, self.resumed_step = {}, self._snapshot.steps

    @contextlib.contextmanager
    def handing_out(self) -> Iterator[None]:
        """The script gets the weights. That may write their own values over them."""
        as_stepped = self._stepped == self._condition()
        yield
        self._taken = self._snapshot.steps
        if as_stepped:
            self._stepped = self._condition()

    def before_step(self) -> None:
        """Refuses to train what could not be saved at the end."""
        if self._checks_left and self.enabled and (self._is_asked() or launched()):
            self._world.agree(self.store.lack_of_room(self.out or "out", self._state.size()))
            self._checks_left -= 1

    def after_step(self, due: bool) -> None:
        self._stepped = self._condition()
        if self.enabled and due:
            self._save_or_warn()

    def before_stopping(self) -> str | None:
        """What to say, or None if the stop must wait for the next step."""
        text = f"stopped after step {self._snapshot.steps}"
        if not self.enabled or self._stepped is None:
            return f"{text}."
        if not self._is_as_stepped():
            return None
        if problem := self._save():
            raise RunError(f"{text}, but could not save a checkpoint: {problem}")
        out = Path(self._world.all_gather(self.store.out)[0]).absolute()
        shared = "--out" in (_native.script_flags() or {}) or not self._outline.out
        out = out.parent if shared and self._number > 1 else out
        how = f"--out {out} --resume" if launched() else f'out="{out}", resume=True'
        return f"{text}, and saved a checkpoint. To go on, run it again with {how}."

    def conclude(self) -> None:
        succeeded = False
        try:
            if self.enabled and self._stepped and self._stepped[0] == self._snapshot.steps:
                succeeded = self._save_last()
        finally:
            self.store.close(succeeded)
            del self._carrier

    def _save_last(self) -> bool:
        """Returns whether the run has succeeded."""
        step = self._snapshot.steps
        stopping = any(self._world.all_gather(script_rank().stopping))
        unsaved = self._taken != step
        if not (stopping or self._is_asked() or (unsaved and launched())):
            return False
        failed = stopping or hasattr(sys, "last_value")  # an uncaught exception
        changed = not self._is_as_stepped()
        if not unsaved:
            failed |= changed or not self._save_or_warn()
        elif problem := self._save(changed):
            raise RunError(f"the result of step {step} could not be saved: {problem}")
        return not failed

    def _is_asked(self) -> bool:
        return bool(self.out) or any(self._outline.checkpoint)

    def _condition(self) -> tuple[Any, ...]:
        return self._snapshot.steps, self._state.versions()

    def _is_as_stepped(self) -> bool:
        """A resumed script repeats what it did after the step, which must not be saved too."""
        return all(self._world.all_gather(self._stepped == self._condition()))

    def _save_or_warn(self) -> bool:
        if problem := self._save():
            self._say(f"no checkpoint of step {self._snapshot.steps} was saved: {problem}")
        return not problem

    def _save(self, changed: bool = False) -> str | None:
        """Returns the problem, on every rank. No run resumes from weights that have `changed`."""
        step = self._snapshot.steps
        if self._saved == step and not changed:
            return None
        self._world.native.set_housekeeping(True)
        problem = self._state.overflow() or self._make_folder() or self._write(changed)
        self.store.restart_clock()
        self._saved = self._saved if problem else step
        return problem

    def _write(self, changed: bool) -> str:
        step = self._snapshot.steps
        more = {
            "kind": type(self._state.optimizer).__name__,
            "beginning": self._beginning,
            "journal": self.journal.through_step(step),
        }
        pieces = self._snapshot.for_checkpoint(more, changed, self.store.is_keeper)
        if pieces is None:
            return "a state dict has more than tensors, numbers and strings."
        return self.store.save(self._carrier, step, pieces.items(), self._state.size(), changed)

    def _make_folder(self) -> str | None:
        if self.out:
            return None
        out, problem = "", None
        try:
            out = subfolder_of(_fresh_folder(), self._number) if self._world.rank == 0 else ""
        except Error as error:
            problem = str(error)
        out, problem = self._world.all_gather((out, problem))[0]
        problem = problem or self._world.first(self.store.lack_of_room(out, 0))
        if problem := problem or self.store.claim(out, 0, lock=True):
            return problem
        self.out = out
        self._say(f"the Pipeline's checkpoints go to {out}.")
        return None

    def _open_newest(self) -> None:
        world, out = self._world, self.out
        path, warnings = self.store.find_newest(out)
        for warning in warnings:
            self._say(warning)
        if not path:
            names = os.listdir(out) if os.path.isdir(out) else []
            found = sorted(name for name in names if not _ACCOUNTS.fullmatch(name))
            world.agree(
                f'{out} has "{found[0]}", but no checkpoint of a Pipeline to resume. Choose '
                "another --out, or add --overwrite to start fresh there."
                if found and not self._outline.overwrite
                else None
            )
            return self._say(f"{out} has no checkpoint, so the run starts fresh.")
        contents, kind = self._snapshot.read(path, verify=False), type(self._state.optimizer)
        if contents["kind"] != kind.__name__:
            raise world.refusal(
                f"{path} has the state of {contents['kind']}, but the optimizer is {kind.__name__}."
            )
        self._snapshot.restore(contents, only_check=True)
        # A script that seeds nothing then draws the same batches too.
        self._snapshot.restore_generators(contents["beginning"])
        self._snapshot.randomness.seed = contents["seed"]
        self._contents, self.journal = contents, Journal(contents["journal"], self.enabled)
        self.resumed_step = contents["steps"]

    def _say(self, text: str) -> None:
        if self._world.rank == 0:
            print(f"sortie: {text}", file=sys.stderr)


@functools.cache
def _fresh_folder() -> str:
    """One for all Pipelines of the script."""
    return os.path.abspath(_native.make_fresh_folder(sys.argv[0].lstrip("-") or "script"))
