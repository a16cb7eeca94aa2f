#!/usr/bin/env python3
"""Train GPT-2 in bf16 on one GPU with sortie and PyTorch in turn, and print the ratio of speeds.

    gpu_gpt.py build/sortie --python VENV/bin/python

Both start from fresh weights, read the same random tokens, clip the gradients and run AdamW,
with no dropout. Without a PyTorch that sees a GPU, only sortie is timed.
"""

import argparse
import array
import json
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
NO_PEER = 3  # an exit status of gpu_gpt_peer.py
DEADLINE_S = 600
# Fresh weights differ between the two, but on random tokens any sound run scores about the same.
LOSS_SLACK = 0.3


@dataclass(frozen=True)
class Size:
    name: str
    vocabulary: int
    layers: int
    width: int
    heads: int
    length: int
    batch: int
    warm_up: int
    steps: int  # with the warm-up


SIZES = {
    "124m": Size("GPT-2 124M", 50257, 12, 768, 12, length=1024, batch=8, warm_up=5, steps=25),
    "tiny": Size("A tiny GPT-2", 61, 1, 16, 2, length=8, batch=2, warm_up=1, steps=3),
}


@dataclass(frozen=True)
class Timing:
    step_ms: float
    loss: float
    version: str = ""


class NoPeer(Exception):
    """PyTorch is missing, or sees no GPU."""


def write_job(folder: Path, size: Size, batch: int) -> None:
    config = {
        "model_type": "gpt2",
        "vocab_size": size.vocabulary,
        "n_layer": size.layers,
        "n_embd": size.width,
        "n_head": size.heads,
        "n_positions": size.length,
        "attn_pdrop": 0,
        "embd_pdrop": 0,
        "resid_pdrop": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    count = size.steps * batch * size.length + 1
    tokens = array.array("H", random.Random(0).choices(range(size.vocabulary), k=count))
    (folder / "tokens.bin").write_bytes(tokens)
    (folder / "job.pbtxt").write_text(f"""model {{ path: "." }}
schedule {{ micro_batches: 1 }}
data {{ path: "tokens.bin" batch_size: {batch} sequence_length: {size.length} }}
optimizer {{ name: "adamw" lr: 0.0003 weight_decay: 0.1 clip_norm: 1.0 }}
steps: {size.steps}
""")


def run(*words: object) -> str:
    command = [str(word) for word in words]
    return subprocess.check_output(command, text=True, timeout=DEADLINE_S)


def time_ours(sortie: Path, folder: Path, size: Size) -> Timing:
    out = folder / "out"
    flags = ["--device", "cuda", "--precision", "bf16", "--quiet", "--overwrite"]
    run(sortie, "run", folder / "job.pbtxt", "--out", out, *flags)
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    step_ms = statistics.mean(step["step_ms"] for step in steps[size.warm_up :])
    return Timing(step_ms, steps[-1]["loss"])


def time_peer(python: str, folder: Path, size: Size, batch: int) -> Timing:
    flags = ["--batch", batch, "--warm-up", size.warm_up]
    try:
        run(python, "-c", "import importlib.util as u; exit(not u.find_spec('torch'))")
    except subprocess.CalledProcessError:
        raise NoPeer(f"{python} has no PyTorch") from None
    try:
        return Timing(**json.loads(run(python, HERE / "gpu_gpt_peer.py", folder, *flags)))
    except subprocess.CalledProcessError as error:
        if error.returncode == NO_PEER:
            raise NoPeer("PyTorch sees no GPU") from None
        raise


def compare(args: argparse.Namespace, folder: Path) -> str:
    size = SIZES[args.size]
    batch = args.batch or size.batch
    write_job(folder, size, batch)

    def speed(timings: list[Timing]) -> str:
        step_ms = statistics.median(timing.step_ms for timing in timings)
        return f"{step_ms:.1f} ms a step ({batch * size.length / step_ms * 1e3:,.0f} tokens/s)"

    title = f"{size.name}, {batch} x {size.length} tokens, bf16"
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(time_ours(args.sortie.resolve(), folder, size))
        print(f"sortie {speed(ours[-1:])}, last loss {ours[-1].loss:.3f}", flush=True)
        try:
            theirs.append(time_peer(args.python, folder, size, batch))
        except NoPeer as reason:
            return f"{title}: sortie {speed(ours)}; the comparison is skipped, as {reason}"
        print(f"PyTorch {speed(theirs[-1:])}, last loss {theirs[-1].loss:.3f}", flush=True)
        if not abs(ours[-1].loss - theirs[-1].loss) <= LOSS_SLACK:
            sys.exit("the losses differ, so the two did not do the same work")
    ratios = [peer.step_ms / own.step_ms for own, peer in zip(ours, theirs, strict=True)]
    return (
        f"{title}: sortie {speed(ours)}, PyTorch {theirs[0].version} eager {speed(theirs)}; "
        f"{statistics.median(ratios):.2f} times its speed ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("--python", default=sys.executable, help="one that has torch")
    parser.add_argument("--size", choices=SIZES, default="124m")
    parser.add_argument("--batch", type=int, help="sequences in a step")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1 or (args.batch is not None and args.batch < 1):
        parser.error("--rounds and --batch must be 1 or more")
    with tempfile.TemporaryDirectory() as folder:
        try:
            print(compare(args, Path(folder)))
        except (subprocess.SubprocessError, OSError) as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
