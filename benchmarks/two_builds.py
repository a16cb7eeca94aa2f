#!/usr/bin/env python3
"""Time two builds of sortie in turn, to see whether a change has cost speed.

two_builds.py OTHER_BUILD/sortie build/sortie [--rounds N]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from compare import STEPS, run_ours, write_job

RUNS = [
    ("relay", "--pp 2"),
    ("relay", "--pp 2 --transport tcp"),
    ("relay", "--dp 2"),
    ("gpt-tiny", "--pp 2"),
    ("gpt-tiny", "--mp 2"),
    ("gpt-tiny", "--sharding 2"),
    ("word2vec", "--dp 2"),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("other", type=Path)
    parser.add_argument("sortie", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print("| Workload | Layout | Step, ms | Times the other's |\n|---|---|---|---|")
    for workload, flags in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(workload, Path(folder))
            times = [
                run_ours(sortie, job, STEPS[workload], flags).step_ms
                for _ in range(args.rounds)
                for sortie in (args.other, args.sortie)
            ]
        ratios = [own / other for other, own in zip(times[::2], times[1::2], strict=True)]
        print(
            f"| {workload} | {flags} | {statistics.median(times[1::2]):.3g} "
            f"| {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
