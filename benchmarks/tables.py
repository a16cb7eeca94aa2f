#!/usr/bin/env python3
"""Grow word2vec's sparse table, and see what that does to step time, traffic and memory.

    tables.py build/sortie [--rows 200000,10000000] ["--updater remote --servers 1" ...]

Two trainers look up ids from all over the table. Traffic is what the loopback interface carries
under `--transport tcp`, so the host should be quiet. Saving fills rank 0's buffers of a few MB more
often the longer it lasts, so a trainer's peak is given without it and with it. The run fails if
step time or traffic grows by 20%, or with servers, if those peaks grow by 2% and 5%.
The default sizes need 11 GB of memory and 3 GB of disk.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from math import inf
from pathlib import Path

from compare import WORD2VEC, write_data
from memory import peaks

UPDATERS = ["--updater local", *(f"--updater remote --servers {n}" for n in range(3))]
TRAINERS = 2
BATCH = 256
WARM_UP = 5
MOST_GROWTH = 0.2
MOST_MEMORY_GROWTH = (0.02, 0.05)


def write_job(folder: Path, rows: int, steps: int) -> Path:
    folder.mkdir()
    write_data(folder / "data.safetensors", steps * BATCH, {"x": ([4], rows), "y": ([], 2000)})
    job = folder / "job.pbtxt"
    job.write_text(
        WORD2VEC.replace("200000", str(rows)) + f"mesh {{ dp: {TRAINERS} }} threads: 1\n"
    )
    return job


def servers_in(flags: str) -> int:
    found = re.search(r"--servers[ =](\d+)", flags)
    return int(found[1]) if found else 0


def trainers_peak(sortie: str, job: Path, flags: str, *more_flags: str) -> float:
    arguments = [str(job), "--device", "cpu", *flags.split(), *more_flags]
    return max(peaks(sortie, arguments, TRAINERS + servers_in(flags))[:TRAINERS])


def step_ms_and_peak(sortie: str, job: Path, flags: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        peak = trainers_peak(sortie, job, flags, "--out", out)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()[WARM_UP:]
    return statistics.median(json.loads(line)["step_ms"] for line in lines), peak


def loopback_bytes() -> int:
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "lo":
            return int(counters.split()[0])
    sys.exit("this host has no loopback interface")


def kilobytes_per_step(sortie: str, job: Path, flags: str, steps: int) -> float:
    """The difference of two runs leaves out what starting costs."""
    command = [sortie, "run", str(job), "--device", "cpu", "--transport", "tcp", *flags.split()]

    def carried(count: int) -> int:
        before = loopback_bytes()
        subprocess.run(
            [*command, "--no-save", "--steps", str(count)], check=True, capture_output=True
        )
        return loopback_bytes() - before

    return (carried(steps) - carried(WARM_UP)) / (steps - WARM_UP) / 1e3


def measure(sortie: str, jobs: dict[int, Path], flags: str, steps: int, rounds: int) -> bool:
    """Prints a row for each size. Sizes take turns, so that a busy spell slows all alike."""
    runs = [[step_ms_and_peak(sortie, job, flags) for job in jobs.values()] for _ in range(rounds)]
    most_without_saving, most_with_saving = MOST_MEMORY_GROWTH if servers_in(flags) else (inf, inf)
    most = [MOST_GROWTH, MOST_GROWTH, most_without_saving, most_with_saving]
    first: list[float] = []
    holds = True
    for (rows, job), of_size in zip(jobs.items(), zip(*runs, strict=True), strict=True):
        figures = [
            statistics.median(ms for ms, _ in of_size),
            kilobytes_per_step(sortie, job, flags, steps),
            trainers_peak(sortie, job, flags),
            max(peak for _, peak in of_size),
        ]
        first = first or figures
        growth = [now / then - 1 for now, then in zip(figures, first, strict=True)]
        holds &= all(grown < limit for grown, limit in zip(growth, most, strict=True))
        cells = [f"{n:.2f} ({grown:+.0%})" for n, grown in zip(figures, growth, strict=True)]
        print(f"| {flags} | {rows:,} | {' | '.join(cells)} |", flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("--rows", default="200000,10000000", help="the table's sizes")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    args, updaters = parser.parse_known_args()
    if args.steps <= WARM_UP:
        parser.error(f"--steps must be above {WARM_UP}")
    sortie = str(args.sortie.resolve())
    with tempfile.TemporaryDirectory() as folder:
        sizes = map(int, args.rows.split(","))
        jobs = {rows: write_job(Path(folder, str(rows)), rows, args.steps) for rows in sizes}
        print("| Flags | Rows | Step, ms | Traffic, kB a step | Trainer's peak, MB | With saving |")
        print("|---|---|---|---|---|---|")
        holds = [
            measure(sortie, jobs, flags, args.steps, args.rounds) for flags in updaters or UPDATERS
        ]
    return 0 if all(holds) else 1


if __name__ == "__main__":
    sys.exit(main())
