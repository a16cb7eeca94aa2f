#!/usr/bin/env python3
"""Print what a checkpoint costs gpt-small, as a share of one step.

    checkpoint.py build/sortie [--pp 2 ...]

One run saves after every second step. A step that follows a save holds the snapshot, and shares the
cores with the background writer, so its excess over its two neighbours is the whole cost.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import write_job

SAVES = 10
MOST = 0.1


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        job, out = write_job("gpt-small", Path(name)), Path(name, "out")
        command = [sys.argv[1], "run", str(job), "--out", str(out), "--quiet"]
        command += ["--steps", str(2 * SAVES + 2), "--checkpoint-every", "2"]
        subprocess.run([*command, *(sys.argv[2:] or ["--pp", "2"])], check=True)
        lines = (out / "metrics.jsonl").read_text().splitlines()
        newest = max((out / "checkpoints").iterdir())
        size = sum(file.stat().st_size for file in newest.iterdir())
    times = [json.loads(line)["step_ms"] for line in lines]
    shares = [2 * times[i] / (times[i - 1] + times[i + 1]) - 1 for i in range(2, len(times), 2)]
    share = statistics.median(shares)
    print(
        f"a checkpoint of {size / 1e6:.0f} MB costs {share:.1%} of a "
        f"{statistics.median(times[1::2]):.0f} ms step ({min(shares):.1%} to {max(shares):.1%})"
    )
    return 0 if share < MOST else 1


if __name__ == "__main__":
    sys.exit(main())
