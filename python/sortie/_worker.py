"""The `sortie` command with a job's Python tasks. It is the launcher, and then each rank.

The user's script does not run again, so it needs no main guard, and may be a notebook.
"""

import functools
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from sortie import _native
from sortie._errors import describe
from sortie._pickling import dumps
from sortie._tasks import Tasks

# It leaves its own traceback, as Sortie may be what cannot be imported.
_SCRIPT = """\
import os, sys, traceback
sys.path[:] = {path!a}
try:
    from sortie._worker import main
    sys.exit(main())
except Exception:
    rank = sys.argv[sys.argv.index("--rank") + 1] if sys.argv[1] == "carrier" else "launcher"
    with open(os.path.join(os.path.dirname(sys.argv[0]), "traceback-" + rank), "wb") as file:
        file.write(traceback.format_exc().encode(errors="backslashreplace"))
    sys.exit(1)
"""


def _program(script: str | Path) -> list[bytes]:
    # Unbuffered, as a rank may be killed.
    return [os.fsencode(word) for word in (sys.executable, "-u", script)]


def prepare(folder: Path, tasks: Tasks) -> list[bytes]:
    """Returns what starts a worker. Only its user can read or write `folder`."""
    outlines, operators = tasks.pack()
    (folder / "outlines.pickle").write_bytes(outlines)
    (folder / "operators.pickle").write_bytes(operators)
    script = folder / "worker.py"
    script.write_text(_SCRIPT.format(path=[os.path.abspath(entry) for entry in sys.path]))
    return _program(script)


def traceback_of(folder: Path, rank: int) -> str:
    """If Python raised there. Where the launcher could blame no rank, any will do."""
    files = sorted(folder.glob(f"traceback-{rank if rank >= 0 else '*'}"))
    return files[0].read_text(encoding="utf-8") if files else ""


def finished(folder: Path, ranks: int) -> dict[str, list[Any]]:
    gathered: dict[str, list[Any]] = {}
    for rank in range(ranks):
        for task, values in pickle.loads((folder / f"finished-{rank}").read_bytes()).items():
            gathered.setdefault(task, []).extend(values)
    return gathered


def main() -> int:
    script, *words = sys.argv
    folder = Path(script).parent
    tasks = Tasks(
        pickle.loads((folder / "outlines.pickle").read_bytes()),
        lambda: pickle.loads((folder / "operators.pickle").read_bytes()),
    )
    work = functools.partial(
        _native.run_worker, _program(script), list(map(os.fsencode, words)), tasks
    )
    if words[0] != "carrier":
        return work()

    tasks.rank = int(words[words.index("--rank") + 1])
    trace = folder / f"traceback-{tasks.rank}"
    trace.unlink(missing_ok=True)  # of the attempt before a restart
    tasks.on_failure = lambda: trace.write_text(tasks.traceback, encoding="utf-8")
    if status := work():
        return status
    try:
        values = tasks.finish()
        pickled = dumps(values) if values else pickle.dumps({})
        (folder / f"finished-{tasks.rank}").write_bytes(pickled)
    except Exception as error:
        trace.write_text(f"finish() raised {describe(error)}", encoding="utf-8")
        return 1
    return 0
