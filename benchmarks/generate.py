#!/usr/bin/env python3
"""Greedy generation: `sortie generate` against transformers' batched `generate`, on the same cores.

    benchmarks/generate.py build/sortie distilbert/distilgpt2

Needs torch and transformers. The two sides take turns, and neither's time includes loading. Sortie
starts afresh for each run, while transformers is warm.
"""

import argparse
import os
import re
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

Tokens = list[list[int]]


def run_sortie(
    sortie: Path, folder: Path, prompts: Tokens, flags: list[str]
) -> tuple[float, Tokens]:
    words = [word for ids in prompts for word in ("--prompt-ids", ",".join(map(str, ids)))]
    command = [str(sortie), "generate", str(folder), "--device", "cpu", *words, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    seconds = re.search(r" in ([\d.]+) s", done.stderr)
    if done.returncode != 0 or seconds is None:
        raise SystemExit(done.stderr)
    return float(seconds[1]), [list(map(int, line.split(","))) for line in done.stdout.split()]


def run_transformers(model: Any, ids: Any, new_tokens: int) -> tuple[float, Tokens]:
    start = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=ids.new_ones(ids.shape),
        max_new_tokens=new_tokens,
        do_sample=False,
        pad_token_id=0,
    )
    return time.perf_counter() - start, output[:, ids.shape[1] :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sortie", type=Path)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--length", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    import torch  # after the cores are chosen, as it sizes its threads by them
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "model.safetensors"]))
    torch.set_num_threads(args.cores)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    draw = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (args.prompts, args.length), generator=draw)
    _, wanted = run_transformers(model, ids, args.new_tokens)

    meshes = [f"--{axis} {args.cores}" for axis in ("pp", "mp", "threads")]
    times: dict[str, list[float]] = {name: [] for name in ["transformers", *meshes]}
    for _ in range(args.repeats):
        times["transformers"].append(run_transformers(model, ids, args.new_tokens)[0])
        for mesh in meshes:
            flags = [*mesh.split(), "--max-new-tokens", str(args.new_tokens)]
            seconds, got = run_sortie(args.sortie, folder, ids.tolist(), flags)
            # transformers pads a sequence that has ended.
            padded = [row + [0] * (len(wanted[0]) - len(row)) for row in got]
            if padded != wanted:
                raise SystemExit(f"{mesh} gives {got}, and transformers {wanted}")
            times[mesh].append(seconds)

    print(
        f"{args.prompts} prompts of {args.length} tokens, {args.new_tokens} new; the same tokens."
    )
    print("\n| Run | Median, s | Range, s | Speed against transformers |\n|---|---|---|---|")
    for name, seconds_of_runs in times.items():
        median = statistics.median(seconds_of_runs)
        spread = f"{min(seconds_of_runs):.2f} to {max(seconds_of_runs):.2f}"
        ratio = statistics.median(times["transformers"]) / median
        print(f"| `{name}` | {median:.2f} | {spread} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
