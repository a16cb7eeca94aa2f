#!/usr/bin/env python3
"""Compare what `sortie plan` predicts and picks with runs of many layouts.

    planner.py build/sortie gpt-small

The host's speed drifts, so planning and running take turns: each round plans afresh, and then runs
the layouts. These are the first round's best, every round's pick, and a grid that does not depend
on the planner. Each figure is a median over the rounds, and the ranges show the noise.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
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
    layouts, picks = grid(args.micro_batches), []
    predicted, measured = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(args.workload, Path(folder))
        for round_ in range(args.rounds):
            costs = f"{folder}/costs-{round_}.json"
            best = list(plan(sortie, job, "--save-costs", costs))
            picks.append(best[0])
            layouts += best[:1] if round_ else best
            step_ms: dict[str, float] = {}
            for flags in layouts:
                step_ms |= plan(sortie, job, "--costs", costs, "--top", "1", *flags.split())
            for flags, ms in step_ms.items():
                predicted[flags].append(ms)
                measured[flags].append(time_ours(sortie, job, STEPS[args.workload], flags))
    typical = {flags: statistics.median(runs) for flags, runs in measured.items()}
    worst = 0.0
    print("| Layout | Predicted ms | Measured ms | Error (range) |\n|---|---|---|---|")
    for flags in sorted(typical, key=typical.__getitem__):
        pairs = zip(predicted[flags], measured[flags], strict=True)
        errors = [guess / truth - 1 for guess, truth in pairs]
        worst = max(worst, abs(statistics.median(errors)))
        print(
            f"| `{flags}` | {statistics.median(predicted[flags]):.0f} | {typical[flags]:.0f} | "
            f"{statistics.median(errors):+.1%} ({min(errors):+.0%} to {max(errors):+.0%}) |"
        )
    regrets = [typical[pick] / min(typical.values()) - 1 for pick in picks]
    regret = statistics.median(regrets)
    print(
        f"\nThe largest error is {worst:.1%}. The pick is {regret:.1%} "
        f"({min(regrets):.0%} to {max(regrets):.0%}) slower than the best."
    )
    return 0 if worst <= 0.15 and regret <= 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
