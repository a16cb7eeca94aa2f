"""The checkpoints that a Pipeline saves by itself, and resuming from them."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sortie import _native
from sortie._errors import InputError, RunError
from sortie.torch import _files, _stopping
from sortie.torch._batch import Marks
from sortie.torch._journal import Entry, Journal
from sortie.torch._setup import subfolder_of
from sortie.torch._shelf import Shelf, check_room, fresh_folder
from sortie.torch._snapshot import Snapshot
from sortie.torch._trees import take_apart
from sortie.torch._world import World

_USUAL_MINUTES, _USUAL_KEEP = 15, 3
# The script has set these by the time of the load. Other keys may be an optimizer's own state.
_SETTINGS = ("lr", "betas", "momentum", "eps", "weight_decay")


class Checkpoints:
    """Its methods are parts of a call of the World."""

    def __init__(
        self,
        world: World,
        outline: _native.ChainOutline,
        number: int,
        snapshot: Snapshot,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        """`number` counts the script's Pipelines."""
        self._world, self._outline, self._number = world, outline, number
        self._snapshot, self._optimizer = snapshot, optimizer
        self._every, minutes, keep = outline.checkpoint
        usual = 0 if self._every else _USUAL_MINUTES
        self._seconds = 60 * (usual if minutes is None else minutes)
        self._keep = keep or _USUAL_KEEP
        self._shelf = Shelf(Path(outline.out)) if outline.out and world.rank == 0 else None
        self._saved_at = time.monotonic()
        self._contents: dict[str, Any] = {}  # of the checkpoint that the script is heading for
        self._stepped: tuple[Any, ...] | None = None  # how the last step left the Pipeline
        self._newest: tuple[int, str] | None = None  # its step and its path
        self._taken = -1  # the step whose weights the script has asked for
        self._checks_left = 2  # of the disk: an optimizer makes its state in its first step
        self._asked = bool(outline.out) or any(outline.checkpoint)
        self.enabled = outline.saves
        self.resumed_step = 0
        self.journal = Journal()
        if outline.resume:
            self._open_newest()
        self._beginning = snapshot.generators() if self.enabled else {}

    def claim_folder(self) -> None:
        if self._shelf is not None:
            self._shelf.claim(self.resumed_step, "damaged" if self.resumed_step else "replaced")

    def is_due(self) -> bool:
        return 0 < self._seconds <= time.monotonic() - self._saved_at

    def arrive(self) -> None:
        """The script has come to the checkpoint's step."""
        self._world.native.set_housekeeping(True)
        groups = self._optimizer.param_groups
        settings = [{key: group[key] for key in _SETTINGS if key in group} for group in groups]
        self._snapshot.restore(self._contents)
        self._snapshot.randomness.evaluations = 0
        for group, own in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(own)
        self._contents, self._saved_at = {}, time.monotonic()
        self._stepped = self._condition()
        self._say(f"resumed after step {self.resumed_step}.", self._outline.quiet)

    def note(self, entry: Entry) -> None:
        if self.enabled:
            self.journal.add(entry)

    def note_eval(self, marks: Marks, result: Any) -> None:
        tensors: list[torch.Tensor] = []
        skeleton = take_apart(result, tensors)
        self.note(Entry(self._snapshot.steps, "eval", marks, (skeleton, tensors)))

    def note_load(self) -> None:
        """A script that has loaded something as new needs no checkpoint."""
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
        if not (self._checks_left and self.enabled and (self._asked or _stopping.launched())):
            return
        size, problem = self._snapshot.state.size(), None
        if self._world.rank == 0:
            try:
                check_room(self._shelf, size)
            except InputError as error:
                problem = str(error)
        self._world.agree(problem)
        self._checks_left -= 1

    def after_step(self, due: bool) -> None:
        self._stepped = self._condition()
        if self.enabled and (due or (self._every and self._snapshot.steps % self._every == 0)):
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
        assert self._newest is not None
        out = Path(self._newest[1]).parents[2 if self._is_in_subfolder() else 1]
        how = f"--out {out} --resume" if _stopping.launched() else f'out="{out}", resume=True'
        return f"{text}, and saved a checkpoint. To go on, run it again with {how}."

    def conclude(self) -> None:
        try:
            if self.enabled and self._stepped and self._stepped[0] == self._snapshot.steps:
                self._save_last()
        finally:
            self._shelf = None  # which frees a fresh folder

    def _save_last(self) -> None:
        step = self._snapshot.steps
        stopping = any(self._world.all_gather(_stopping.requested()))
        unsaved = self._taken != step
        if not (stopping or self._asked or self._newest or (unsaved and _stopping.launched())):
            return
        failed = stopping or hasattr(sys, "last_value")  # an uncaught exception
        changed = not self._is_as_stepped()
        if not unsaved:
            failed |= changed or not self._save_or_warn()
        elif problem := self._save(changed):
            raise RunError(f"the result of step {step} could not be saved: {problem}")
        if self._shelf is not None and not failed:
            self._shelf.remove_set_aside()

    def _condition(self) -> tuple[Any, ...]:
        return self._snapshot.steps, self._snapshot.state.versions()

    def _is_as_stepped(self) -> bool:
        """A resumed script repeats what it did after the step, which must not be saved too."""
        return all(self._world.all_gather(self._stepped == self._condition()))

    def _is_in_subfolder(self) -> bool:
        launchers = "--out" in (_native.script_flags() or {})
        return self._number > 1 and (launchers or not self._outline.out)

    def _save_or_warn(self) -> bool:
        if problem := self._save():
            self._say(f"no checkpoint of step {self._snapshot.steps} was saved: {problem}")
        return problem is None

    def _save(self, changed: bool = False) -> str | None:
        """Returns the problem, on every rank. No run resumes from weights that have `changed`."""
        step, world = self._snapshot.steps, self._world
        if self._newest is not None and self._newest[0] == step and not changed:
            return None
        world.native.set_housekeeping(True)
        self._saved_at = time.monotonic()
        if not all(world.all_gather(_files.is_plain(self._snapshot.state.without_values()))):
            return "a state dict has more than tensors, numbers and strings."
        if problem := self._snapshot.state.overflow():
            return problem
        contents = {
            **self._snapshot.outline({}),
            "kind": type(self._optimizer).__name__,
            "beginning": self._beginning,
            "journal": self.journal.through_step(step),
        }
        size, parts = self._snapshot.state.size(), self._snapshot.state.parts([0])
        path = ""
        if world.rank == 0:
            try:
                shelf = self._shelf or self._make_shelf()
                _files.write_in_parts(shelf.stage(size), contents, parts)
                path = os.fspath(
                    shelf.publish_changed(step) if changed else shelf.publish(step, self._keep)
                )
            except InputError as error:
                problem = str(error)
            except (OSError, RuntimeError) as error:
                if isinstance(error, RunError):
                    raise
                problem = _files.unwritten(self._shelf.out if self._shelf else Path("out"), error)
                if self._shelf is not None:
                    self._shelf.sweep()
        for _ in parts:  # the other ranks send theirs, whatever becomes of them
            pass
        path, problem = world.all_gather((path, problem))[0]
        self._saved_at = time.monotonic()
        if problem is None:
            self._newest = step, path
        return problem

    def _make_shelf(self) -> Shelf:
        out = Path(subfolder_of(fresh_folder(), self._number))
        out.mkdir(exist_ok=True)
        shelf = Shelf(out)
        shelf.claim(0, "replaced", lock=True)
        self._shelf = shelf
        self._say(f"the Pipeline's checkpoints go to {out}.")
        return self._shelf

    def _open_newest(self) -> None:
        world = self._world
        path, problem = world.all_gather(self._choose() if world.rank == 0 else None)[0]
        if problem is not None:
            raise world.refusal(problem)
        if path is None:
            return self._say(f"{self._outline.out} has no checkpoint, so the run starts fresh.")
        contents, problem = _files.read(Path(path))
        kind = type(self._optimizer).__name__
        if problem is None and contents["kind"] != kind:
            problem = f"{path} has the state of {contents['kind']}, but the optimizer is {kind}."
        world.agree(problem)
        self._snapshot.check(contents)
        # A script that seeds nothing then draws the same batches too.
        self._snapshot.restore_generators(contents["beginning"])
        self._snapshot.randomness.seed = contents["seed"]
        self._contents, self.resumed_step = contents, contents["steps"]
        self._newest, self.journal = (self.resumed_step, path), Journal(contents["journal"])

    def _choose(self) -> tuple[str | None, str | None]:
        """The newest sound checkpoint, or why the run must not start."""
        assert self._shelf is not None
        out, found = self._outline.out, self._shelf.checkpoints()
        for path in found:
            if (damage := _files.damage_in(path)) is None:
                return os.fspath(path), None
            self._say(f"{damage} That checkpoint is passed over.")
        if found:
            return None, f"{out}: all its checkpoints are damaged. Nothing was changed."
        if (strangers := self._shelf.strangers()) and not self._outline.overwrite:
            return None, (
                f'{out} has "{strangers[0]}", but no checkpoint of a Pipeline to resume. Choose '
                "another --out, or add --overwrite to start fresh there."
            )
        return None, None

    def _say(self, text: str, quiet: bool = False) -> None:
        if self._world.rank == 0 and not quiet:
            print(f"sortie: {text}", file=sys.stderr)
