"""Checks, runs, verifies and generates. Keyword options are the command's flags."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sortie import _launched, _native, _worker
from sortie._arrays import DTYPES, convert
from sortie._child import COMMAND, run_child
from sortie._errors import InputError, RunError, Stopped
from sortie._files import PathLike
from sortie._job import Job
from sortie._message import SCHEMA
from sortie._operator import current
from sortie._result import Result
from sortie._staging import Staged, stage


def check(
    job: Job | PathLike,
    *,
    data: Any = None,
    validation: Any = None,
    weights: Any = None,
    **options: Any,
) -> str:
    """Validates, plans and verifies a job, and returns a summary. Raises InputError."""
    with stage(job, data=data, validation=validation, weights=weights) as staged:
        return staged.request("run", options).check(staged.tasks)


def run(
    job: Job | PathLike,
    *,
    data: Any = None,
    validation: Any = None,
    weights: Any = None,
    out: PathLike | None = None,
    **options: Any,
) -> Result:
    """Runs a job on its mesh; or, where a launcher started this script, one rank of it.

    Args:
        data: Replaces the job's files: paths, arrays by input name, or one array of tokens.
        validation: Likewise.
        weights: A path, or arrays by parameter name.
        out: A folder for the results. A job that trains gets a new one in out/ by default, unless
            `no_save=True`.
        options: Any flag of `sortie run`, as in `pp=2, micro_batches=8, quiet=True`.

    Raises:
        InputError: Nothing ran.
        RunError: With the rank that failed first, and the traceback if a Python task did.
    """
    rank = _native.rank_among_several()
    options |= _launched.script_options()
    out = options.get("out", out)
    with stage(job, data=data, validation=validation, weights=weights) as staged:
        if "generation" in staged.fields:
            raise InputError("this job generates. Pass it to sortie.generate().")
        if out is None and options.get("resume"):
            raise InputError("resume=True needs out=, the folder of the earlier run.")
        trains = "optimizer" in staged.fields
        no_save = options.pop("no_save", False)
        if no_save and out is not None:
            raise InputError("no_save=True keeps nothing, and out= names a folder. Drop one.")
        kept = out is not None or (trains and not no_save)
        if trains and not kept:
            options.setdefault("checkpoint_minutes", 0)
        quiet = bool(rank or options.get("quiet"))
        with contextlib.ExitStack() as stack:
            # The other ranks hear from rank 0 which new folder it has made.
            if kept and out is None and not rank:
                out = stack.enter_context(_fresh_folder(job, quiet))
            folder = staged.folder / "out" if out is None else Path(out).absolute()
            options["out"] = None if kept and out is None else folder
            place = stack.enter_context(_followed(folder)) if kept and not rank else lambda: folder
            if rank is None:
                finished = _run_all_ranks(staged, options, saves=trains and kept)
            else:
                finished = _launched.run_rank(staged, options, rank)
            if not kept and not quiet:
                print("sortie: that folder was temporary. Pass out= to keep it.", file=sys.stderr)
            return Result(place(), trains, out is not None, finished, rank or 0)


@contextlib.contextmanager
def _followed(folder: Path) -> Iterator[Callable[[], Path]]:
    """Makes the folder, and tells where it is now: a run stays with one that is moved."""
    with contextlib.ExitStack() as stack:
        for path in (*reversed(folder.parents), folder):
            with contextlib.suppress(OSError):
                path.mkdir()
                stack.callback(_remove_if_empty, path)
        try:
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            link = Path(f"/proc/self/fd/{descriptor}")
        except OSError:  # which the run will explain
            link = folder
        yield lambda: folder if folder.resolve() == link.resolve() else link.resolve()


def _remove_if_empty(folder: PathLike) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


@contextlib.contextmanager
def _fresh_folder(job: Job | PathLike, quiet: bool) -> Iterator[str]:
    """A new folder in out/, which goes again if the run leaves it empty."""
    stem = "job" if isinstance(job, Job) else Path(job).name.encode(errors="replace").decode()
    folder = _native.make_fresh_folder(stem)
    if not quiet:
        print(f"sortie: the results go to {folder}.", file=sys.stderr)
    try:
        yield folder
    finally:
        _remove_if_empty(folder)


def _run_all_ranks(staged: Staged, options: dict[str, Any], saves: bool) -> dict[str, list[Any]]:
    request = staged.request("run", options)
    needs = request.needs(staged.tasks)
    if staged.tasks and needs.hosts:
        raise InputError(
            "Python tasks cannot be sent to other hosts. Start this script on each of them, with "
            "torchrun, srun or mpirun."
        )
    if staged.tasks and needs.ranks == 1 and not needs.restarts:
        _run_here(staged, request, saves)
        return staged.tasks.finish()
    _launch(staged, "run", options, saves=saves)
    return _worker.finished(staged.folder, needs.ranks) if staged.tasks else {}


def _pass_on(handler: object, number: int, frame: FrameType | None) -> None:
    """Do with a signal what `handler` would have done."""
    if callable(handler):
        handler(number, frame)
    elif handler == signal.SIG_DFL:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _run_here(staged: Staged, request: _native.Request, saves: bool) -> None:
    interrupts = _native.Interrupts()
    interrupted = False
    own_handler = signal.getsignal(signal.SIGINT)

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if interrupts.abandoned() and not interrupted:
            if current.call is not None:
                raise TimeoutError("the job has given up on this task")
            return
        if own_handler is not signal.default_int_handler:
            return _pass_on(own_handler, number, frame)
        interrupted = True
        if not saves or not interrupts.request_stop():
            raise KeyboardInterrupt
        print("sortie: stopping after this step. Press Ctrl-C again to stop now.", file=sys.stderr)

    # Even a process that ignores Ctrl-C needs the signal, to free a task that is stuck.
    interrupts.handled = (
        threading.current_thread() is threading.main_thread() and own_handler is not None
    )
    if interrupts.handled:
        signal.signal(signal.SIGINT, on_interrupt)
    try:
        request.run_only_rank(staged.tasks, interrupts)
    except Stopped as stop:
        print(f"sortie: {stop}", file=sys.stderr)
        raise KeyboardInterrupt from None
    finally:
        if interrupts.handled:
            signal.signal(signal.SIGINT, own_handler)
    if interrupted:
        raise KeyboardInterrupt


def _launch(staged: Staged, command: str, options: dict[str, Any], **how: Any) -> None:
    program = _worker.prepare(staged.folder, staged.tasks) if staged.tasks else [bytes(COMMAND)]
    # For each rank's NumPy or PyTorch. Without it, the launcher gives them their share of cores.
    threads = options.get("threads") or staged.fields.get("threads")
    variables = {"OMP_NUM_THREADS": str(threads)} if staged.tasks and threads else {}
    request = staged.request(command, options)
    if failure := run_child(program, command, request, variables=variables, **how):
        if isinstance(failure.error, RunError):
            staged.tasks.traceback = _worker.traceback_of(staged.folder, failure.rank)
        raise failure.error


def _output_of(staged: Staged, command: str, options: dict[str, Any]) -> str:
    staged.request(command, options).needs(staged.tasks)  # which refuses a bad job
    with tempfile.TemporaryFile() as file:
        _launch(staged, command, options, output=file.fileno())
        file.seek(0)
        return file.read().decode(errors="replace")


def verify(
    job: Job | PathLike,
    *,
    data: Any = None,
    validation: Any = None,
    weights: Any = None,
    **options: Any,
) -> str:
    """Runs a job on its mesh and on one rank. RunError names the first tensor that differs."""
    with stage(job, data=data, validation=validation, weights=weights) as staged:
        return _output_of(staged, "verify", options).rstrip()


def generate(
    model: Job | PathLike, prompts: Iterable[Any] = (), *, quiet: bool = True, **options: Any
) -> list[NDArray[np.int64]]:
    """Continues each prompt, a sequence of token ids, and returns the new ids of each.

    Args:
        model: A Hugging Face folder, or a job with a `model`, whose own prompts come first.
        options: Any flag of `sortie generate`, as in `max_new_tokens=64, temperature=0.8, pp=2`.
    """
    job = Job(**model.to_dict()) if isinstance(model, Job) else Job(model={"path": model})
    if job.model.path is not None and not os.path.isdir(job.model.path):
        raise InputError(
            f"{job.model.path!r} is not a folder. For a model on the hub, use sortie.hf.model()."
        )
    for name in options.keys() & SCHEMA["Generation"].keys():
        job.generation[name] = options.pop(name)
    for prompt in job.generation.prompt:
        if prompt.text is not None:
            raise InputError("a prompt is text. Give its ids, or use sortie.hf.generate().")
    for prompt in prompts:
        job.generation.prompt.add(ids=_ids_of(prompt))
    if not job.generation.prompt:
        raise InputError("generate needs a prompt, as in prompts=[[1, 2, 3]].")
    with stage(job) as staged:
        lines = _output_of(staged, "run", options | {"quiet": quiet}).splitlines()
    return [np.array([int(id_) for id_ in line.split(",") if id_], np.int64) for line in lines]


def _ids_of(prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        raise InputError("a prompt is text. Give its ids, or use sortie.hf.generate().")
    if np.ndim(prompt) != 1:
        raise InputError("each prompt is a sequence of ids. For one prompt, write [[1, 2, 3]].")
    try:
        return list(convert(prompt, DTYPES["I64"])) if len(prompt) else []
    except InputError as error:
        raise InputError(f"the prompt {prompt!r:.80}: {error}.") from None
