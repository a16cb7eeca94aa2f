"""The same answer on any mesh: the reference cases on a seeded sample of the grid.

SORTIE_GRID=all runs the whole grid, and SORTIE_SEED=N draws another sample.
"""

import itertools
import os
import random

import pytest

from check_cases import compare_output
from harness import CASES, case_job, sortie

NAMES = ["mlp", "ragged", "tied", "forward", "sparse", "gpt2", "llama"]
AXES = {
    "dp": [1, 2, 3],
    "pp": [1, 2, 3, 4],
    "mp": [1, 2, 3],
    "sharding": [1, 2, 3],
    "micro-batches": [1, 3, 8],
    "schedule": ["gpipe", "1f1b"],
    "transport": ["auto", "tcp"],
}
RUNS_PER_CASE = 7
SEED = int(os.environ.get("SORTIE_SEED", 0))


def allows(name: str, point: dict) -> bool:
    too_few_tasks = name == "sparse" and point["pp"] > 2
    uneven_heads = name in ("gpt2", "llama") and point["mp"] == 3
    return not too_few_tasks and not uneven_heads and point["dp"] * point["sharding"] <= 4


def points_of(name: str) -> list[dict]:
    grid = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]
    grid = [point for point in grid if allows(name, point)]
    if os.environ.get("SORTIE_GRID") == "all":
        return grid

    def values_in(points: list[dict]) -> set:
        return {item for point in points for item in point.items()}

    # Each case meets every value of every axis.
    draw = random.Random(f"{SEED} {name}")
    while values_in(sample := draw.sample(grid, RUNS_PER_CASE)) != values_in(grid):
        pass
    return sample


RUNS = [
    (name, " ".join(f"--{flag} {value}" for flag, value in point.items()))
    for name in NAMES
    for point in points_of(name)
]
RUNS.append(("tied", "--dp 2 --pp 2 --mp 2 --order mp,sharding,pp,dp"))
RUNS.append(("tied", "--dp 2 --pp 2 --sharding 2 --mp 2 --order sharding,mp,pp,dp"))
RUNS.append(("forward", "--dp 2 --sharding 3 --order sharding,dp"))
RUNS.append(("gpt2", "--pp 2 --threads 2"))
RUNS.append(("llama", "--pp 3 --mp 2 --recompute"))
RUNS.append(("llama", "--pp 2 --sharding 2 --schedule zb-v --recompute"))


@pytest.mark.parametrize(("name", "flags"), RUNS)
def test_case_matches_its_reference(name, flags, out):
    print(f"SORTIE_SEED={SEED}")
    sortie("run", case_job(name), "--out", out, *flags.split()).expect(0)
    compare_output(CASES / name, out)
