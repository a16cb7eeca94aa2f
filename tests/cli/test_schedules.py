"""The same answer under any schedule: the reference cases on a seeded sample of the grid.

SORTIE_GRID=all runs the whole grid, and SORTIE_SEED=N draws another sample.
"""

import itertools
import json
import os
import random
import re
import shutil

import pytest

from check_cases import compare_output
from harness import CASES, ROOT, case_job, sortie

FILES = ROOT / "tests/schedules"
NAMES = ["mlp", "ragged", "tied", "gpt2", "llama"]
NAMED = [
    "interleaved",
    "interleaved --chunks 3",
    "zb-h1",
    "zb-h2",
    "zb-v",
    "auto",
    "auto --max-in-flight 1",
    "auto --chunks 2",
]
SIZES = [f"--pp {pp} --micro-batches {count}" for pp, count in [(1, 2), (2, 5), (3, 1), (4, 3)]]
SCHEDULES = [*NAMED, *sorted(path.name for path in FILES.glob("*.csv"))]
MESHES = ["", "--dp 2", "--mp 2", "--sharding 2", "--dp 2 --mp 2"]
SEED = int(os.environ.get("SORTIE_SEED", 0))


def runs_of(schedule: str, device: str, count: int) -> list[tuple[str, str, str]]:
    grid = [
        (device, name, f"--schedule {schedule} {size} {mesh}")
        for name, size, mesh in itertools.product(
            NAMES, SIZES if schedule in NAMED else [""], MESHES
        )
    ]
    if os.environ.get("SORTIE_GRID") == "all":
        return grid
    return random.Random(f"{SEED} {schedule} {device}").sample(grid, count)


RUNS = [run for name in SCHEDULES for run in runs_of(name, "cpu", 3) + runs_of(name, "cuda", 1)]


@pytest.mark.parametrize(("device", "name", "flags"), RUNS)
def test_case_matches_its_reference(device, name, flags, out, request):
    print(f"SORTIE_SEED={SEED}")
    words = ["run", case_job(name), "--out", out, "--device", device, *flags.split()]
    gpus = {"binary": request.getfixturevalue("emulated")} if device == "cuda" else {}
    sortie(*words, cwd=FILES, **gpus).expect(0)
    compare_output(CASES / name, out)


def stages_of_tasks(*args: object) -> list[int]:
    plan = json.loads(sortie("graph", *args, "--format", "json").expect(0).stdout)
    return [task["stage"] for task in plan["tasks"]]


def test_pins_count_virtual_stages(job):
    job.append('mesh { pp: 2 } schedule { name: "zb-v" }').pin(embed=0, middle=2, head=3)
    assert stages_of_tasks(job.path) == [0, 1, 0]
    assert stages_of_tasks(job.path, "--schedule", "interleaved") == [0, 0, 1]
    assert stages_of_tasks(job.path, "--schedule", "1f1b") == [0, 1, 1]
    assert stages_of_tasks(job.path, "--schedule", FILES / "uneven.csv") == [1, 2, 1]
    job.replace("stage: 3", "stage: 4")
    sortie("check", job.path).expect(2, job.place_of("stage: 4"), "from 0 to 3")


@pytest.mark.parametrize("schedule", ["interleaved", "zb-h2", "zb-v", "auto", "overlapped_v.csv"])
def test_pins_may_lead_back_to_an_earlier_stage(job, schedule):
    job.append("mesh { pp: 2 }").pin(embed=1, middle=0, head=1)
    sortie("verify", job.path, "--schedule", schedule, cwd=FILES).expect(0)


@pytest.mark.parametrize(
    ("schedule", "middle", "head", "instead"),
    [("interleaved", 1, 0, "1f1b"), ("zb-v", 0, 1, "zb-h1"), ("overlapped_v.csv", 0, 1, "zb-h1")],
)
def test_a_schedule_that_pins_rule_out_is_not_replaced_silently(
    job, schedule, middle, head, instead
):
    def ask(command: str, *flags: str):
        return sortie(command, job.path, "--schedule", schedule, *flags, cwd=FILES)

    job.append('mesh { pp: 2 } schedule { name: "zb-v" }')
    assert "warning" not in ask("check").expect(0).stderr
    job.pin(embed=3, middle=middle, head=head)
    warning = f"{schedule} does not have, so it runs as {instead}."
    ask("run", "--quiet", "--no-save").expect(0, warning)
    assert f"schedule: {instead}," in ask("check").expect(0, warning).stdout
    assert json.loads(ask("simulate", "--json").expect(0, warning).stdout)["schedule"] == instead


def test_the_limit_in_flight_is_held_against_the_order_that_runs(job):
    sortie("simulate", "--schedule", "zb-v", "--pp", 2, "--max-in-flight", 2).expect(0)
    # Three tasks leave a rank with one chunk, in which a micro-batch counts whole.
    job.append('mesh { pp: 2 } schedule { name: "zb-v" max_in_flight: 2 }')
    sortie("check", job.path).expect(2, "under zb-v", "holds 4", "the limit is 2")
    job.pin(embed=3, middle=0, head=1)
    sortie("check", job.path).expect(2, "under zb-h1", "the limit is 2")


def test_another_schedule_drops_the_settings_of_the_jobs_own(job):
    job.append('mesh { pp: 2 } schedule { name: "auto" chunks: 2 max_in_flight: 1 }')
    sortie("check", job.path, "--schedule", "gpipe").expect(0)
    sortie("check", job.path, "--schedule", "gpipe", "--chunks", 2).expect(2, "--chunks: ")


def test_a_file_sets_the_layout_and_the_saved_job_repeats_the_run(job, tmp_path):
    def losses(out_name: str, *args: object, cwd=ROOT) -> list[float]:
        out = tmp_path / out_name
        sortie("run", *args, "--out", out, cwd=cwd).expect(0)
        assert re.search(r"pp: 3\b.*micro_batches: 2\b", (out / "job.pbtxt").read_text(), re.S)
        return [
            json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()
        ]

    job.append("mesh { pp: 2 } schedule { micro_batches: 7 }")
    by_flag = losses("a", job.path, "--schedule", "uneven.csv", cwd=FILES)
    assert losses("b", tmp_path / "a/job.pbtxt") == by_flag
    shutil.copy(FILES / "uneven.csv", tmp_path / "beside.csv")
    job.replace("micro_batches: 7", 'micro_batches: 7 name: "beside.csv"')
    assert losses("c", job.path) == by_flag
