#!/usr/bin/env python3
"""Time each schedule on 8 carriers whose tasks sleep, against its simulated makespan.

Then add random jitter, and time the schedules that split backward with and without filling bubbles.
Both of those runs sleep for the same times. Use an idle machine: every late wake-up counts.
"""

import argparse
import json
import statistics
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

RANKS = 8
CHUNKS = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zb-h1": 1, "zb-h2": 1, "zb-v": 2, "auto": 1}
SPLIT = ["zb-h1", "zb-h2", "zb-v", "auto"]
WEIGHTS_PER_RANK = 8  # a transformer block alone has 12 kernels in its W


@dataclass
class Bench:
    sortie: str
    micro_batches: int
    costs: list[float]  # F, I and W of a rank, in milliseconds
    steps: int

    def task(self, index: int, chunks: int, jitter: float) -> str:
        forward, input_, weight = self.costs
        weights = [f"w{index}_{i}" for i in range(WEIGHTS_PER_RANK // chunks)]

        def attrs(**durations: float) -> str:
            numbers = {**durations, "jitter": jitter}
            text = "".join(f"attr {{ name: '{k}' f: {v} }}" for k, v in numbers.items())
            return text + f"attr {{ name: 'seed' i: {index} }}"

        weighs = "".join(
            f"op {{ type: 'weigh' inputs: '{name}' outputs: '{name}_out' "
            f"{attrs(weight=weight / WEIGHTS_PER_RANK)} }}"
            for name in weights
        )
        inputs = [f"scaled{index}", *(f"{name}_out" for name in weights)]
        params = "".join(f"param {{ name: '{name}' shape: 1 }}" for name in weights)
        last = index + 1 == RANKS * chunks
        loss = f"op {{ type: 'mean' inputs: 'x{index + 1}' outputs: 'loss' }}" if last else ""
        return f"""{params} param {{ name: 'gain{index}' shape: 1 init {{ constant: 1 }} }}
            task {{
              op {{ type: 'mul' inputs: ['x{index}', 'gain{index}'] outputs: 'scaled{index}' }}
              {weighs}
              op {{ type: 'work' inputs: {inputs} outputs: 'x{index + 1}'
                    {attrs(forward=forward / chunks, input=input_ / chunks)} }}
              {loss}
            }}"""

    def layout(self, schedule: str) -> list[str]:
        return [f"--schedule={schedule}", f"--pp={RANKS}", f"--micro-batches={self.micro_batches}"]

    def simulated_ms(self, schedule: str) -> float:
        costs = ",".join(map(str, [*self.costs, 0]))
        command = [self.sortie, "simulate", *self.layout(schedule), "--costs", costs, "--json"]
        return float(json.loads(subprocess.check_output(command))["makespan"])

    def steps_ms(self, schedule: str, jitter: float = 0, *flags: str) -> list[float]:
        chunks = CHUNKS[schedule]
        tasks = "".join(self.task(index, chunks, jitter) for index in range(RANKS * chunks))
        rows = self.micro_batches
        header = json.dumps(
            {"x0": {"dtype": "F32", "shape": [rows, 1], "data_offsets": [0, 4 * rows]}}
        )
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            data = struct.pack("<Q", len(header)) + header.encode() + bytes(4 * rows)
            (folder / "data.safetensors").write_bytes(data)
            (folder / "job.pbtxt").write_text(
                f"""program {{ input {{ name: 'x0' shape: [-1, 1] }} {tasks} loss: 'loss' }}
                data {{ path: 'data.safetensors' batch_size: {rows} }}
                optimizer {{ name: 'sgd' }} steps: {self.steps + 1} device: 'cpu' threads: 1"""
            )
            command = [self.sortie, "run", "job.pbtxt", "--quiet", "--out=out"]
            subprocess.run([*command, *self.layout(schedule), *flags], cwd=folder, check=True)
            lines = (folder / "out/metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["step_ms"] for line in lines[1:]]


def compare_with_simulation(bench: Bench) -> None:
    print("| Schedule | Simulated, ms | Median step | Fastest step |\n|---|---|---|---|")
    for schedule in CHUNKS:
        wanted = bench.simulated_ms(schedule)
        over = [step / wanted - 1 for step in bench.steps_ms(schedule)]
        median = statistics.median(over)
        print(f"| {schedule} | {wanted:.0f} | {median:+.1%} | {min(over):+.1%} |", flush=True)


def compare_filling(bench: Bench, jitter: float) -> None:
    print(f"| Schedule, ±{jitter:.0%} jitter | Plain, ms | Filling, ms | Gain |\n|---|---|---|---|")
    for schedule in SPLIT:
        plain = bench.steps_ms(schedule, jitter, "--fill-bubbles=false")
        filled = bench.steps_ms(schedule, jitter)
        gains = [a / b - 1 for a, b in zip(plain, filled, strict=True)]
        print(
            f"| {schedule} | {statistics.mean(plain):.0f} | {statistics.mean(filled):.0f} "
            f"| {statistics.mean(gains):+.1%} ± {statistics.stdev(gains):.1%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sortie", type=Path, help="build/benchmarks/sleeping_sortie")
    parser.add_argument("--micro-batches", type=int, default=16)
    parser.add_argument("--costs", default="24,24,24", help="F,I,W of a rank, in milliseconds")
    parser.add_argument("--steps", type=int, default=5, help="timed in each run; at least 2")
    parser.add_argument("--jitter", type=float, default=0.2)
    parser.add_argument("--only", choices=["makespan", "filling"])
    args = parser.parse_args()
    costs = [float(cost) for cost in args.costs.split(",")]
    bench = Bench(str(args.sortie.resolve()), args.micro_batches, costs, args.steps)
    if args.only != "filling":
        compare_with_simulation(bench)
    if args.only != "makespan":
        print()
        compare_filling(bench, args.jitter)


if __name__ == "__main__":
    main()
