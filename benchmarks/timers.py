#!/usr/bin/env python3
"""Measure what the timers add to a run, by comparing its timed steps with its others.

    timers.py build/sortie relay

The steps after a timed one count with it, as rank 0 reads the marks meanwhile. What this cannot see
is the one branch that every task takes in a step that is not timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import write_job

STEPS = {"relay": 20_000, "gpt-tiny": 100}
MOST_AFFECTED = 10


def overhead(sortie: Path, job: Path, steps: int, flags: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [str(sortie), "run", str(job), "--steps", str(steps), "--out", out, "--quiet"]
        subprocess.run([*command, *flags.split()], check=True)
        every = json.loads(Path(out, "timings.json").read_text())["timed_every"]
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    if every == 1:
        sys.exit("every step is timed, so there is nothing to compare with")
    by_phase: list[list[float]] = [[] for _ in range(every)]
    for line in lines[max(every, MOST_AFFECTED) :]:
        by_phase[line["step"] % every].append(line["step_ms"])
    means = [statistics.mean(times) for times in by_phase]
    plain = statistics.mean(means[min(MOST_AFFECTED, every // 2) :])
    print(f"1 step in {every} is timed, and takes {means[0]:.3f} ms instead of {plain:.3f} ms")
    return statistics.mean(means) / plain - 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("workload", choices=STEPS)
    parser.add_argument("--flags", default="--pp 2", help="for sortie run")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(args.workload, Path(folder))
        shares = [
            overhead(args.sortie.resolve(), job, STEPS[args.workload], args.flags)
            for _ in range(args.rounds)
        ]
    share = statistics.median(shares)
    print(f"{args.workload}: timers add {share:.2%} ({min(shares):.2%} to {max(shares):.2%})")
    return 0 if share < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
