"""The checkpoints in an output folder, as rank 0 sees them. Methods may raise OSError."""

import contextlib
import functools
import itertools
import os
import re
import shutil
import sys
from pathlib import Path

from sortie import _native
from sortie._errors import InputError
from sortie.torch import _files

_CHECKPOINT = re.compile(r"step-(\d{8,})\.torch")
_UNFINISHED = ".unfinished-torch"
# What a Pipeline writes before its first checkpoint.
_ACCOUNTS = re.compile(
    r"(job\.pbtxt|metrics\.jsonl|timings\.json|trace\.json|report\.html).*"
    r"|checkpoints|pipeline-\d+|lost\+found|\..*"
)


class Shelf:
    """A checkpoint gets and loses its name in one rename, so a kill leaves only whole ones."""

    def __init__(self, out: Path) -> None:
        self._out = out.absolute()
        self._pinned: _native.PinnedFolder | None = None

    @property
    def out(self) -> Path:
        """Where the folder is now, if it has been moved since claim()."""
        return self._out if self._pinned is None else Path(self._pinned.name)

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = [path for path in self._folder.glob("step-*") if _CHECKPOINT.fullmatch(path.name)]
        return sorted(found, key=_step_of, reverse=True)

    def strangers(self) -> list[str]:
        """What a run that starts afresh here could be about to replace."""
        names = [path.name for path in self.out.glob("*") if not _ACCOUNTS.fullmatch(path.name)]
        of_a_job = (path for path in self._folder.glob("step-*") if not path.suffix)
        return sorted([*names, *(f"checkpoints/{path.name}" for path in of_a_job)])

    def claim(self, steps_done: int, reason: str, lock: bool = False) -> None:
        """Without `lock`, the run's carrier has locked the folder."""
        self._pinned = _native.PinnedFolder(os.fspath(self._out))
        if lock:
            self._pinned.lock()
        self.sweep()
        self._set_aside_after(steps_done, reason)

    def stage(self, size: int) -> Path:
        """Older checkpoints give way if the disk is short of `size` bytes, but never the newest."""
        self._folder.mkdir(exist_ok=True)
        self.sweep()
        for old in self.checkpoints()[:0:-1]:
            if (disk := shutil.disk_usage(self._folder)).total > 0 and disk.free < size:
                self._remove(old)
        staged = self._folder / _UNFINISHED
        staged.mkdir()
        return staged

    def publish(self, step: int, keep: int) -> Path:
        self._set_aside_after(step - 1, "replaced")  # of a script that has gone back with load()
        path = self._publish_as(self._folder / f"step-{step:08}.torch")
        for old in self.checkpoints()[keep:]:
            self._remove(old)
        return path

    def publish_changed(self, step: int) -> Path:
        return self._publish_as(_free_name(self._folder / f"step-{step:08}.changed"))

    def sweep(self) -> None:
        shutil.rmtree(self._folder / _UNFINISHED, ignore_errors=True)

    def remove_set_aside(self) -> None:
        for path in list(self._folder.glob("step-*.torch.*-*")):
            self._remove(path)

    @property
    def _folder(self) -> Path:
        return self.out / "checkpoints"

    def _publish_as(self, path: Path) -> Path:
        (self._folder / _UNFINISHED).rename(path)
        _files.sync(self._folder)
        _files.sync(self.out)
        return path

    def _set_aside_after(self, step: int, reason: str) -> None:
        for path in self.checkpoints():
            if _step_of(path) > step:
                path.rename(_free_name(path.with_name(f"{path.name}.{reason}")))

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # one that stays is no reason to fail
            shutil.rmtree(path.rename(self._folder / _UNFINISHED))


@functools.cache
def fresh_folder() -> Path:
    """One for all Pipelines of the script."""
    return Path(_native.make_fresh_folder(sys.argv[0].lstrip("-") or "script")).absolute()


def check_room(shelf: Shelf | None, size: int) -> None:
    """For checkpoints of that size. Without a shelf, they will go to a fresh folder."""
    out = Path("out") if shelf is None else shelf.out
    nearest = os.fspath(next(path for path in (out, *out.parents) if path.exists()))
    advice = "keep nothing with --no-save"
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{out}: cannot be written. Choose another --out, or {advice}.")
    if shelf is not None and shelf.checkpoints():
        _native.check_room(nearest, size, "a checkpoint", advice)
    else:  # one stays until the next is whole
        _native.check_room(nearest, 2 * size, "two checkpoints", advice)
    _native.check_open_files()


def _free_name(stem: Path) -> Path:
    paths = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
