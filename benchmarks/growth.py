#!/usr/bin/env python3
"""Check that ten times the micro-batches, tasks or data cost about ten times the time.

    growth.py build/sortie

Each job is a chain of small layers on two stages. Times are of the whole command, start-up
included, and medians of runs that take turns.
"""

import argparse
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

WIDTH = 64
ROWS_PER_MICRO_BATCH = 8
FACTOR = 10
MOST_GROWTH = 15


@dataclass(frozen=True)
class Size:
    micro_batches: int = 64
    tasks: int = 2
    rows: int = 1 << 16
    steps: int = 20


def sizes() -> dict[str, tuple[Size, Size]]:
    batches = Size(micro_batches=640)
    # Neither size fits the cache, or this would time the step out of it.
    tasks = Size(tasks=1000, micro_batches=16, steps=4)
    epoch = Size(rows=512_000, steps=1000)
    return {
        "640 micro-batches": (batches, replace(batches, micro_batches=640 * FACTOR)),
        "1000 tasks": (tasks, replace(tasks, tasks=1000 * FACTOR)),
        "An epoch of 131 MB": (epoch, Size(rows=epoch.rows * FACTOR, steps=epoch.steps * FACTOR)),
    }


def write_data(path: Path, rows: int) -> None:
    block = struct.pack(f"<{WIDTH}f", *(column / WIDTH for column in range(WIDTH))) * 512
    column = {"dtype": "F32", "shape": [rows, WIDTH], "data_offsets": [0, rows * WIDTH * 4]}
    header = json.dumps({"x": column}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.writelines(block for _ in range(rows // 512))


def write_job(folder: Path, size: Size) -> Path:
    folder.mkdir()
    write_data(folder / "data.safetensors", size.rows)
    values = ["x", *(f"h{index}" for index in range(size.tasks))]
    layers = "\n".join(
        f"""param {{ name: "w{index}" shape: [{WIDTH}, {WIDTH}] init {{ normal: 0.001 }} }}
        task {{ name: "t{index}"
          op {{ type: "linear" inputs: ["{value}", "w{index}"] outputs: "z{index}" }}
          op {{ type: "add" inputs: ["{value}", "z{index}"] outputs: "s{index}" }}
          op {{ type: "tanh" inputs: "s{index}" outputs: "h{index}" }} }}"""
        for index, value in enumerate(values[:-1])
    )
    (folder / "job.pbtxt").write_text(f"""program {{
      input {{ name: "x" dtype: F32 shape: [-1, {WIDTH}] }}
      {layers}
      task {{ name: "end" op {{ type: "mean" inputs: "{values[-1]}" outputs: "loss" }} }}
      loss: "loss"
    }}
    schedule {{ micro_batches: {size.micro_batches} }}
    data {{ path: "data.safetensors" batch_size: {size.micro_batches * ROWS_PER_MICRO_BATCH} }}
    optimizer {{ name: "sgd" lr: 1e-6 }}
    steps: {size.steps}""")
    return folder / "job.pbtxt"


def run(sortie: Path, job: Path) -> tuple[float, float]:
    """Seconds, and the MiB of the largest process."""
    started = time.monotonic()
    flags = ["--pp", "2", "--threads", "1", "--quiet", "--no-save"]
    child = subprocess.Popen([sortie, "run", job, *flags])
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{job} failed")
    return time.monotonic() - started, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Ten times | Seconds | Growth | Peak MiB |\n|---|---|---|---|")
    growths = []
    for name, pair in sizes().items():
        with tempfile.TemporaryDirectory() as folder:
            jobs = [write_job(Path(folder, str(i)), size) for i, size in enumerate(pair)]
            rounds = [[run(args.sortie.resolve(), job) for job in jobs] for _ in range(args.rounds)]
        (small_s, small_mib), (large_s, large_mib) = (
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
        )
        growths.append(large_s / small_s)
        print(
            f"| {name} | {small_s:.2f} to {large_s:.2f} | {growths[-1]:.1f} "
            f"| {small_mib:.0f} to {large_mib:.0f} |"
        )
    return 0 if max(growths) <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
