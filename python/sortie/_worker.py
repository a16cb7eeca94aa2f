"""The `sortie` command with a job's Python tasks. It is the launcher, and then each rank.

The user's script does not run again, so it needs no main guard, and may be a notebook.
"""

import os
import pickle
import re
import sys
from pathlib import Path
from typing import Any

from sortie import _native
from sortie._errors import describe
from sortie._pickling import dumps
from sortie._tasks import Tasks

_SCRIPT = """\
import sys
sys.path[:] = {path!a}
from sortie._worker import main
sys.exit(main())
"""


def _program(script: str | Path) -> list[bytes]:
    # Unbuffered, as a rank may be killed.
    return [os.fsencode(word) for word in (sys.executable, "-u", script)]


def program() -> list[bytes]:
    """What starts another like this process."""
    return _program(_own_script)


def prepare(folder: Path, tasks: Tasks) -> list[bytes]:
    """Returns what starts a worker. Only its user can read or write `folder`."""
    outlines, operators = tasks.pack()
    (folder / "outlines.pickle").write_bytes(outlines)
    (folder / "operators.pickle").write_bytes(operators)
    script = folder / "worker.py"
    script.write_text(_SCRIPT.format(path=[os.path.abspath(entry) for entry in sys.path]))
    return _program(script)


def traceback_for(folder: Path, message: str) -> str:
    """Of the rank that the message blames, if a Python task failed there."""
    blamed = re.search(r"\brank (\d+) failed", message)
    file = folder / f"traceback-{blamed[1] if blamed else ''}"
    return file.read_text(encoding="utf-8") if file.exists() else ""


def finished(folder: Path, ranks: int) -> dict[str, list[Any]]:
    gathered: dict[str, list[Any]] = {}
    for rank in range(ranks):
        for task, values in pickle.loads((folder / f"finished-{rank}").read_bytes()).items():
            gathered.setdefault(task, []).extend(values)
    return gathered


_own_script = sys.argv[0] if sys.argv else ""


def main() -> int:
    words = sys.argv[1:]
    folder = Path(_own_script).parent
    tasks = Tasks(
        pickle.loads((folder / "outlines.pickle").read_bytes()),
        lambda: pickle.loads((folder / "operators.pickle").read_bytes()),
    )
    if words[0] != "carrier":
        return _native.run_worker(list(map(os.fsencode, words)), tasks)

    tasks.rank = int(words[words.index("--rank") + 1])
    trace = folder / f"traceback-{tasks.rank}"
    trace.unlink(missing_ok=True)  # of the attempt before a restart
    tasks.on_failure = lambda: trace.write_text(tasks.traceback, encoding="utf-8")
    if status := _native.run_worker(list(map(os.fsencode, words)), tasks):
        return status
    try:
        values = tasks.finish()
        pickled = dumps(values) if values else pickle.dumps({})
        (folder / f"finished-{tasks.rank}").write_bytes(pickled)
    except Exception as error:
        trace.write_text(f"finish() raised {describe(error)}", encoding="utf-8")
        return 1
    return 0
