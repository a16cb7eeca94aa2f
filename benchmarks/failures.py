#!/usr/bin/env python3
"""Measure how fast a job ends and recovers after a kill, its memory over time, and 64 ranks.

failures.py build/sortie [end] [recover] [memory] [ranks]
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from compare import write_job

KILLS = 7
DEADLINE_S = 3600
FOREVER = "--steps 1000000000"
MEMORY_STEPS = (1_000, 10_000, 50_000, 100_000)


class Run:
    def __init__(self, launcher: "subprocess.Popen[bytes]", out: Path) -> None:
        self.launcher = launcher
        self.metrics = out / "metrics.jsonl"
        self.log = out.with_name("log")

    def ranks(self) -> list[int]:
        pid = self.launcher.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def last_step(self) -> int:
        with contextlib.suppress(FileNotFoundError, IndexError), self.metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1000))
            return int(file.read().split(b"\n")[-2].split(b":")[1].split(b",")[0])
        return 0

    def wait_until(self, condition: Callable[[], bool], pause_s: float = 0.002) -> None:
        deadline = time.monotonic() + DEADLINE_S
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the run ended or hung:\n{self.log.read_text()}")
            time.sleep(pause_s)

    def wait_for_step(self, step: int, pause_s: float = 0.002) -> None:
        self.wait_until(lambda: self.last_step() >= step, pause_s)


@contextlib.contextmanager
def running(sortie: str, workload: str, flags: str) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        out = Path(name, "out")
        job = write_job(workload, Path(name))
        command = [sortie, "run", str(job), "--out", str(out), "--device", "cpu", *flags.split()]
        with subprocess.Popen(command, stderr=log) as launcher:
            try:
                yield Run(launcher, out)
            finally:
                launcher.send_signal(signal.SIGHUP)


def summary(seconds: list[float]) -> str:
    median, most = statistics.median(seconds), max(seconds)
    return f"median {median:.3f} s, at most {most:.3f} s in {len(seconds)} kills"


def end(sortie: str) -> None:
    seconds = []
    for kill in range(KILLS):
        with running(sortie, "gpt-tiny", f"--pp 2 {FOREVER}") as run:
            run.wait_for_step(2)
            killed = time.monotonic()
            os.kill(run.ranks()[kill % 2], signal.SIGKILL)
            run.launcher.wait()
            seconds.append(time.monotonic() - killed)
    print(f"gpt-tiny at pp 2, from a kill to the job's end: {summary(seconds)}")


def time_recovery(run: Run, victim: int) -> float:
    """Until a step beyond all those before the kill has ended, so lost steps count too."""
    run.wait_for_step(run.last_step() + 2)
    restarts = run.log.read_text().count("sortie: restart")
    killed = time.monotonic()
    os.kill(run.ranks()[victim], signal.SIGKILL)
    reached = run.last_step()
    run.wait_until(lambda: run.log.read_text().count("sortie: restart") > restarts)
    run.wait_for_step(max(reached, run.last_step()) + 1)
    return time.monotonic() - killed


def recover(sortie: str) -> None:
    flags = f"--pp 2 {FOREVER} --checkpoint-every 1 --max-restarts {KILLS}"
    with running(sortie, "gpt-tiny", flags) as run:
        seconds = [time_recovery(run, kill % 2) for kill in range(KILLS)]
    print(f"gpt-tiny at pp 2, from a kill to the next new step: {summary(seconds)}")


def resident_kib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0])


def memory(sortie: str) -> None:
    with running(sortie, "relay", f"--pp 2 {FOREVER}") as run:
        for step in MEMORY_STEPS:
            run.wait_for_step(step, pause_s=0.05)
            sizes = " and ".join(f"{resident_kib(pid):,}" for pid in run.ranks())
            print(f"relay at pp 2, after {step:,} steps: the ranks hold {sizes} KiB", flush=True)


def ranks(sortie: str) -> None:
    with running(sortie, "gpt-tiny", f"--dp 8 --pp 4 --mp 2 --micro-batches 4 {FOREVER}") as run:
        started = time.monotonic()
        run.wait_for_step(1, pause_s=0.02)
        first = time.monotonic()
        run.wait_for_step(11, pause_s=0.02)
        each = (time.monotonic() - first) / 10
        print(
            f"gpt-tiny on {len(run.ranks())} ranks and {len(os.sched_getaffinity(0))} cores: "
            f"first step after {first - started:.1f} s, then {each:.2f} s each"
        )


def main() -> None:
    measures = {measure.__name__: measure for measure in (end, recover, memory, ranks)}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(measures):
        sys.exit(__doc__)
    for name in sys.argv[2:] or measures:
        measures[name](sys.argv[1])


if __name__ == "__main__":
    main()
