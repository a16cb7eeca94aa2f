#!/usr/bin/env python3
"""Print the share of a core that each rank uses while a stream's source has nothing to read.

idle.py build/examples/stream [--transport tcp]
"""

import subprocess
import sys
import time
from pathlib import Path

JOB = Path(__file__).resolve().parents[1] / "examples/stream/job.pbtxt"
START_UP_S = 2
WINDOW_S = 10


def cpu_seconds(pid: str) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    command = [sys.argv[1], "run", str(JOB), "--threads", "1", "--quiet", *sys.argv[2:]]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as launcher:
        time.sleep(START_UP_S)
        ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
        before = [cpu_seconds(pid) for pid in ranks]
        time.sleep(WINDOW_S)
        for rank, (pid, start) in enumerate(zip(ranks, before, strict=True)):
            print(f"rank {rank}: {(cpu_seconds(pid) - start) / WINDOW_S:.2%} of a core")
    return launcher.returncode


if __name__ == "__main__":
    sys.exit(main())
