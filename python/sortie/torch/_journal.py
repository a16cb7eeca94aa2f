"""What a Pipeline's calls returned, so that a resumed script can run from its top.

The script owns the loop, the data and the schedulers. If it gets the same answers again, all of
those come to where they were, and the Pipeline has only to load its own state at that point.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sortie.torch._batch import PARTS, Marks
from sortie.torch._trees import map_leaves, tensors_in

_MOST_OUTPUT_BYTES = 64 << 20  # of eval(), in all

NOT_REPLAYABLE = (
    "a resumed run has not yet reached its checkpoint, so it does not have the weights of this "
    "step. Skip this while `pipe.replaying` is true."
)


class Entry(NamedTuple):
    steps: int  # that were done before
    method: str
    marks: Marks
    result: Any  # None if it was too large to keep

    def misfit(self, marks: Marks) -> str | None:
        for part, then, now in zip(PARTS, self.marks, marks, strict=True):
            if None not in (then, now) and then != now:
                return (
                    f"after {self.steps} steps, {self.method}() gets other {part} than in the run "
                    "that saved the checkpoint. To resume, a script must make the same batches "
                    "again. To train on other data, give the checkpoint to load()."
                )
        return None


class Journal:
    def __init__(self, saved: Sequence[Sequence[Any]] = ()) -> None:
        self._entries = [Entry(*one) for one in saved]
        self._bytes = sum(_bytes_in(one.result) for one in self._entries)
        self._pending = collections.defaultdict[tuple[int, str], collections.deque[Entry]](
            collections.deque
        )
        for entry in self._entries:
            self._pending[entry.steps, entry.method].append(entry)

    @property
    def unfinished(self) -> bool:
        """Of the saved entries, the last has yet to be taken."""
        return bool(self._pending)

    def add(self, entry: Entry) -> None:
        if not self.unfinished:
            size = _bytes_in(entry.result)
            fits = self._bytes + size <= _MOST_OUTPUT_BYTES
            self._bytes += size if fits else 0
            self._entries.append(
                entry._replace(result=map_leaves(_copy, entry.result) if fits else None)
            )

    def take(self, steps: int, method: str) -> Entry | None:
        queue = self._pending.get((steps, method))
        entry = queue.popleft() if queue else None
        if entry is self._entries[-1]:
            self.finish()
        return entry

    def finish(self) -> None:
        self._pending.clear()

    def through_step(self, step: int) -> list[tuple[Any, ...]]:
        """In types that a file can hold. It ends with the call that completed the step."""
        end = len(self._entries)
        while self._entries[end - 1][:2] != (step - 1, "step"):
            end -= 1
        return [tuple(entry) for entry in self._entries[:end]]


def _copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _bytes_in(result: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(result))
