#!/usr/bin/env python3
"""Time `sortie check` of a 96-layer GPT on 8,192 ranks, under every schedule.

planning.py build/sortie
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 50257,
    "n_positions": 2048,
    "n_embd": 12288,
    "n_layer": 96,
    "n_head": 96,
}
JOB = """mesh { dp: 64 pp: 16 mp: 8 } schedule { micro_batches: 256 }
model { path: "." } data { path: "text.txt" batch_size: 16384 sequence_length: 2048 }
optimizer { name: "adamw" } memory: 1000000000000000"""
SCHEDULES = [
    "gpipe",
    "1f1b",
    "interleaved",
    "interleaved --chunks 6",
    "zb-h1",
    "zb-h2",
    "zb-v",
    "zb-v --recompute",
    "auto",
    "auto --chunks 2",
]


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "job.pbtxt").write_text(JOB)
        (folder / "text.txt").write_text("a" * 4096)
        print("| Schedule | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
        for schedule in SCHEDULES:
            command = [sys.argv[1], "check", f"{folder}/job.pbtxt", "--schedule", *schedule.split()]
            start = time.monotonic()
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as check:
                _, status, usage = os.wait4(check.pid, 0)
            if status != 0:
                return 1
            print(
                f"| {schedule} | {time.monotonic() - start:.2f} "
                f"| {usage.ru_utime + usage.ru_stime:.2f} | {usage.ru_maxrss * 1024 / 1e6:.0f} |",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
