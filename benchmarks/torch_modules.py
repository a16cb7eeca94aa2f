#!/usr/bin/env python3
"""Time sortie.torch and torch.distributed.pipelining in turn, on the very same PyTorch modules.

    torch_modules.py build/sortie relay --at-least 2
    torch_modules.py build/sortie gpt-tiny --ours 1f1b --ours zb-v --peer 1f1b --peer zbv

Run it with a Python that imports both, as with PYTHONPATH=build/python.
The modules, batches, loss and optimizer are torch_peer.py's.
Each side has two ranks of one thread, each on a core of its own. A round's ratio is between the
sides' fastest schedules, and their last losses must agree.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
WARM_UP = 3
STEPS = {"relay": 60, "gpt-tiny": 12, "gpt-small": 4}
# For both sides: freed tensors stay with the process.
TUNED = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def run_rank(workload: str, steps: int) -> None:
    import torch

    import torch_peer
    from sortie.torch import Pipeline

    torch.set_num_threads(1)
    sizes = torch_peer.WORKLOADS[workload]
    torch.manual_seed(0)
    pipe = Pipeline(
        torch_peer.build_units(workload),
        torch_peer.loss_fn,
        lambda params: torch_peer.make_optimizer(workload, params)[0],
        micro_batches=sizes.micro_batches,
        device="cpu",
        no_save=True,
    )
    torch.manual_seed(1)
    rows = sizes.rows * sizes.micro_batches
    batches = [torch_peer.make_batch(workload, rows) for _ in range(min(WARM_UP + steps, 256))]
    stamps = []
    for batch in itertools.islice(itertools.cycle(batches), WARM_UP + steps):
        loss = pipe.step(*batch)
        stamps.append(time.perf_counter())
        if pipe.steps == 1:
            os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[pipe.rank]})
    times = [end - begin for begin, end in itertools.pairwise(stamps[WARM_UP - 1 :])]
    if pipe.rank == 0:
        print(json.dumps({"step_ms": statistics.median(times) * 1e3, "last_loss": loss}))


def measure(*command: object) -> tuple[float, float]:
    done = subprocess.run(
        list(map(str, command)),
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | TUNED | {"SORTIE_PYTHON": sys.executable},
    )
    result = json.loads(done.stdout.splitlines()[-1])
    return result["step_ms"], result["last_loss"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("workload", choices=STEPS)
    parser.add_argument("--ours", action="append", help="a schedule of Sortie's")
    parser.add_argument("--peer", action="append", help="a schedule of torch_peer.py")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--at-least", type=float, default=0, help="fail below this ratio")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    steps, ratios = args.steps or STEPS[args.workload], []
    if args.as_rank:
        run_rank(args.workload, steps)
        return 0
    our_flags = ("--pp", 2, "--threads", 1)
    our_rank = (__file__, args.sortie, args.workload, "--steps", steps, "--as-rank")
    peers_flags = ("--warmup", WARM_UP, "--steps", steps, "--pin")
    for _ in range(args.rounds):
        ours, our_loss = min(
            measure(args.sortie.resolve(), "run", *our_flags, "--schedule", schedule, *our_rank)
            for schedule in args.ours or ["1f1b"]
        )
        peer, peers_loss = min(
            measure(sys.executable, HERE / "torch_peer.py", args.workload, schedule, *peers_flags)
            for schedule in args.peer or ["1f1b"]
        )
        if not math.isclose(our_loss, peers_loss, rel_tol=1e-3):
            sys.exit(f"the last loss is {our_loss} with sortie, but {peers_loss} with PyTorch")
        ratios.append(peer / ours)
        print(f"sortie.torch {ours:.2f} ms, PyTorch {peer:.2f} ms", flush=True)
    ratio = statistics.median(ratios)
    print(f"{args.workload}: {ratio:.2f} times PyTorch ({min(ratios):.2f} to {max(ratios):.2f})")
    return 0 if ratio >= args.at_least else 1


if __name__ == "__main__":
    sys.exit(main())
