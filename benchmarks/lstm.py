#!/usr/bin/env python3
"""Time an epoch of the LSTM classifier on one rank, on two, and on two over TCP, in turns.

    lstm.py build/sortie

The job is that of examples/lstm_classifier, on generated rows: ids that follow Zipf's law, about 15
to a row, and 12 classes. A time is that of the whole command, with reading the text and saving.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

JOB = Path(__file__).resolve().parents[1] / "examples/lstm_classifier/job.pbtxt"
VOCABULARY, CLASSES, LONGEST, MEAN_LENGTH = 30_000, 12, 200, 15
# Flags, and the least gain over one rank.
SETUPS = {
    "one rank": ("", 1.0),
    "two ranks": ("--dp 2", 1.6),
    "two ranks, TCP": ("--dp 2 --transport tcp", 1.4),
}


def write_job(folder: Path, rows: int) -> Path:
    """A row's first id tells its class, so the loss falls only if the state carries it along."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.gamma(4, MEAN_LENGTH / 4, rows).round().astype(int), 1, LONGEST)
    ids = (VOCABULARY ** random.random(lengths.sum())).astype(int) - 1
    with (folder / "train.csv").open("w") as file:
        for row in np.split(ids, lengths.cumsum()[:-1]):
            file.write(f"{row[0] % CLASSES},{','.join(map(str, row.tolist()))}\n")
    lines = JOB.read_text().splitlines(keepends=True)
    job = folder / "job.pbtxt"
    job.write_text("".join(line for line in lines if not line.startswith("validation")))
    return job


def timed(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def epoch(sortie: Path, job: Path, flags: str) -> tuple[float, float, float]:
    """Its seconds, its median step in ms, and the mean loss of its last steps."""
    with tempfile.TemporaryDirectory() as out:
        common = ("--device", "cpu", "--threads", 1, "--out", out, "--quiet")
        seconds = timed(sortie, "run", job, *common, *flags.split())
        steps = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    step_ms = statistics.median(step["step_ms"] for step in steps)
    return seconds, step_ms, statistics.mean(step["loss"] for step in steps[-20:])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sortie = args.sortie.resolve()
    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in SETUPS}
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), args.rows)
        print(f"`sortie check` reads {args.rows:,} rows in {timed(sortie, 'check', job):.2f} s\n")
        for _ in range(args.rounds):
            for name, (flags, _) in SETUPS.items():
                runs[name].append(epoch(sortie, job, flags))

    print("| Setup | Epoch, s | Step, ms | Last loss | Gain | Wanted |\n|---|---|---|---|---|---|")
    enough = True
    for name, (_, wanted) in SETUPS.items():
        seconds, step_ms, loss = map(statistics.median, zip(*runs[name], strict=True))
        gains = [one[0] / run[0] for one, run in zip(runs["one rank"], runs[name], strict=True)]
        gain = statistics.median(gains)
        enough &= gain >= wanted
        print(
            f"| {name} | {seconds:.1f} | {step_ms:.2f} | {loss:.4f} "
            f"| {gain:.2f} ({min(gains):.2f} to {max(gains):.2f}) | {wanted} |"
        )
    return 0 if enough else 1


if __name__ == "__main__":
    sys.exit(main())
