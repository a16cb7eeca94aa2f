#!/usr/bin/env python3
"""Compare what `sortie plan` predicts and picks with runs of many layouts.

    planner.py build/sortie gpt-small

The layouts are the planner's own best, and a grid that does not depend on it. They run in turn, and
each counts with its median over the rounds. The range of a layout's runs shows the host's noise.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import STEPS, time_ours, write_job


def plan(sortie: Path, job: Path, *flags: str) -> dict[str, float]:
    """Predicted milliseconds by flags, the fastest first."""
    command = [str(sortie), "plan", str(job), "--ranks", "2", "--json", *flags]
    answer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {" ".join(layout["flags"]): layout["step_ms"] for layout in answer["layouts"]}


def grid(micro_batches: list[int]) -> list[str]:
    meshes = [
        "--dp 2",
        "--sharding 2",
        "--mp 2",
        "--pp 2 --schedule 1f1b",
        "--pp 2 --schedule zb-v",
    ]
    return [f"{mesh} --micro-batches {count}" for mesh in meshes for count in micro_batches]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("workload", choices=["gpt-tiny", "gpt-small"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[2, 8], help="of the grid")
    args = parser.parse_args()
    sortie = args.sortie.resolve()
    with tempfile.TemporaryDirectory() as folder:
        job, costs = write_job(args.workload, Path(folder)), f"{folder}/costs.json"
        predicted = plan(sortie, job, "--save-costs", costs)
        pick = next(iter(predicted))
        for flags in grid(args.micro_batches):
            predicted |= plan(sortie, job, "--costs", costs, "--top", "1", *flags.split())
        rounds = [
            {flags: time_ours(sortie, job, STEPS[args.workload], flags) for flags in predicted}
            for _ in range(args.rounds)
        ]
    measured = {flags: statistics.median(times[flags] for times in rounds) for flags in predicted}
    errors = {flags: predicted[flags] / measured[flags] - 1 for flags in predicted}
    print("| Layout | Predicted ms | Measured ms (range) | Error |\n|---|---|---|---|")
    for flags in sorted(measured, key=measured.__getitem__):
        runs = [times[flags] for times in rounds]
        print(
            f"| `{flags}` | {predicted[flags]:.1f} | {measured[flags]:.1f} "
            f"({min(runs):.0f} to {max(runs):.0f}) | {errors[flags]:+.1%} |"
        )
    worst = max(abs(error) for error in errors.values())
    regret = measured[pick] / min(measured.values()) - 1
    print(
        f"\nThe largest error is {worst:.1%}. The pick is {regret:.1%} slower than the best: {pick}"
    )
    return 0 if worst <= 0.15 and regret <= 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
