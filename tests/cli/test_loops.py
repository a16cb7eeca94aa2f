"""Loops in the job format: the same rows on any mesh, and what is refused."""

import json

import numpy as np
import pytest

from harness import sortie
from tensor_files import read_tensors, write_tensors

ADD_ONE = """\
program {
  input { name: "start" shape: [-1] }
  param { name: "one" shape: [1] init { constant: 1 } }
  task { name: "step" op { type: "add" inputs: ["x", "one"] outputs: "more" } }
  task {
    name: "loop"
    type: COND
    carry { name: "x" first: "start" next: "more" last: "result" }
    max_iterations: 10
  }
  fetch: "result"
}
data { path: "data.safetensors" batch_size: 4 }
"""

# A row runs until its count passes its own limit. The body has a tensor that is split over mp, one
# that skips a task, one from before the loop, and a carry without rows. A second loop follows.
RAGGED = """\
program {
  input { name: "x" shape: [-1, 4] }
  input { name: "limit" shape: [-1] }
  param { name: "up" shape: [6, 4] split: 0 }
  param { name: "down" shape: [4, 6] split: 1 }
  param { name: "one" shape: [1] }
  task {
    name: "before"
    op { type: "linear" inputs: ["x", "up"] outputs: "bias" }
    op { type: "scale" inputs: "limit" outputs: "zero" attr { name: "factor" f: 0 } }
    op { type: "mse" inputs: ["zero", "limit"] outputs: "early loss" }
  }
  task { name: "widen" op { type: "linear" inputs: ["h", "up"] outputs: "wide" } }
  task {
    name: "bend"
    op { type: "add" inputs: ["wide", "bias"] outputs: "biased" }
    op { type: "tanh" inputs: "biased" outputs: "bent" }
    op { type: "identity" inputs: "h" outputs: "same" }
  }
  task { name: "narrow" op { type: "linear" inputs: ["bent", "down"] outputs: "change" } }
  task {
    name: "update"
    op { type: "mul" inputs: ["change", "rate"] outputs: "scaled" }
    op { type: "add" inputs: ["same", "scaled"] outputs: "next h" }
    op { type: "scale" inputs: "rate" outputs: "next rate" attr { name: "factor" f: 0.5 } }
    op { type: "add" inputs: ["count", "one"] outputs: "next count" }
  }
  task {
    name: "refine"
    type: COND
    op { type: "greater" inputs: ["next count", "limit"] outputs: "done" }
    carry { name: "h" first: "x" next: "next h" last: "refined" }
    carry { name: "count" first: "zero" next: "next count" last: "iterations" }
    carry { name: "rate" first: "one" next: "next rate" }
    until: "done"
    max_iterations: 6
  }
  task {
    name: "fibonacci"
    type: COND
    op { type: "add" inputs: ["a", "b"] outputs: "sum" }
    op { type: "add" inputs: ["i", "one"] outputs: "next i" }
    op { type: "scale" inputs: "one" outputs: "four" attr { name: "factor" f: 4 } }
    op { type: "greater" inputs: ["next i", "four"] outputs: "enough" }
    carry { name: "a" first: "zero" next: "b" }
    carry { name: "b" first: "iterations" next: "sum" last: "grown" }
    carry { name: "i" first: "one" next: "next i" last: "last i" }
    until: "enough"
    max_iterations: 100
  }
  task {
    name: "after"
    op { type: "linear" inputs: ["refined", "up"] outputs: "features" }
    op { type: "add" inputs: ["features", "bias"] outputs: "y" }
    op { type: "mse" inputs: ["refined", "x"] outputs: "late loss" }
  }
  loss: ["early loss", "late loss"]
  fetch: ["y", "iterations", "grown", "last i", "bias", "limit"]
}
weights: "weights.safetensors"
data { path: "data.safetensors" batch_size: 16 }
"""
ROWS = 21


@pytest.fixture
def add_one(tmp_path):
    write_tensors(tmp_path / "data.safetensors", {"start": np.arange(4, dtype="f4")})
    (tmp_path / "job.pbtxt").write_text(ADD_ONE)
    return tmp_path / "job.pbtxt"


@pytest.fixture
def ragged(tmp_path):
    """The job, and what it must give."""
    draw = np.random.default_rng(0)
    x, up, down = (draw.normal(size=shape).astype("f4") for shape in [(ROWS, 4), (6, 4), (4, 6)])
    limit = draw.integers(0, 9, ROWS).astype("f4")
    write_tensors(tmp_path / "data.safetensors", {"x": x, "limit": limit})
    weights = {"up": up, "down": down / 4, "one": np.ones(1, "f4")}
    write_tensors(tmp_path / "weights.safetensors", weights)
    (tmp_path / "job.pbtxt").write_text(RAGGED)

    bias, h, iterations = x @ up.T, x.copy(), np.minimum(limit + 1, 6)
    for row in range(ROWS):
        for i in range(int(iterations[row])):
            h[row] += 0.5**i * (np.tanh(h[row] @ up.T + bias[row]) @ weights["down"].T)
    tensors = {"y": h @ up.T + bias, "iterations": iterations, "grown": 5 * iterations}
    tensors |= {"last i": [5], "bias": bias, "limit": limit}
    losses = [np.mean(limit[s] ** 2) + np.mean((h - x)[s] ** 2) for s in np.s_[:16, 16:]]
    return tmp_path / "job.pbtxt", tensors, losses


def check_ragged(ragged, out, *flags, **options):
    job, tensors, losses = ragged
    sortie("run", job, "--out", out, *flags, **options).expect(0)
    got = read_tensors(out / "outputs.safetensors")
    assert got.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_allclose(got[name], values, rtol=1e-4, atol=1e-5, err_msg=name)
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    np.testing.assert_allclose([step["loss"] for step in steps], losses, rtol=1e-5)


@pytest.mark.parametrize("flags", ["", "--pp 2", "--micro-batches 4", "--dp 3 --pp 2 --mp 2"])
def test_adding_one_ten_times(add_one, out, flags):
    sortie("run", add_one, "--out", out, *flags.split()).expect(0)
    assert read_tensors(out / "outputs.safetensors")["result"].tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--micro-batches 5",
        "--pp 2 --micro-batches 1",
        "--pp 3 --mp 2 --micro-batches 7",
        "--pp 5 --micro-batches 20",
        "--dp 2 --sharding 2 --pp 2 --micro-batches 3",
        "--pp 4 --transport tcp",
        "--pp 2 --schedule interleaved --chunks 3",
        "--pp 3 --cuts bend,update",
    ],
)
def test_rows_that_stop_at_different_iterations_give_the_same_on_any_mesh(ragged, out, flags):
    check_ragged(ragged, out, *flags.split())


def test_pins_may_lead_a_loop_back_and_forth(ragged, out):
    text = RAGGED
    for task, stage in {"widen": 2, "bend": 0, "narrow": 2, "refine": 1, "after": 0}.items():
        text = text.replace(f'name: "{task}"', f'name: "{task}" stage: {stage}')
    ragged[0].write_text(text)
    check_ragged(ragged, out, "--pp", 3, "--mp", 2)


@pytest.mark.parametrize("seed", range(4))
def test_loops_have_no_race_on_gpus(ragged, out, emulated, seed):
    mode = ["independent", "one_queue", "synchronous", "starve"][seed]
    flags = ["--pp 3 --mp 2", "--pp 2 --dp 2 --cpu-stages 1"][seed % 2].split()
    env = {"SORTIE_EMULATOR_SEED": seed, "SORTIE_EMULATOR_MODE": mode}
    check_ragged(ragged, out, "--device", "cuda", *flags, binary=emulated, env=env)


def test_a_finished_slot_is_refilled_while_another_runs_on(tmp_path):
    """One row takes 10 iterations, and the nine others take one each, in the other slot."""
    job = ADD_ONE.replace('"step"', '"step" stage: 0').replace("batch_size: 4", "batch_size: 10")
    job = job.replace("max_iterations: 10", 'max_iterations: 99 until: "done"').replace(
        "fetch:",
        'param { name: "nine" shape: [1] init { constant: 9 } } task { name: "test" stage: 1 '
        'op { type: "greater" inputs: ["more", "nine"] outputs: "done" } } fetch:',
    )
    (tmp_path / "job.pbtxt").write_text(job)
    write_tensors(tmp_path / "data.safetensors", {"start": np.array([0] + [9] * 9, "f4")})
    ended = sortie("run", tmp_path / "job.pbtxt", "--pp", 2, "--micro-batches", 10, "--v", 3)
    rounds = [line for line in ended.expect(0).stderr.splitlines() if "hears that the loop" in line]
    assert len(rounds) == 2 * (10 * 2 + 1)  # on two ranks


def test_check_graph_and_verify_know_loops(ragged):
    job = ragged[0]
    summary = sortie("check", job, "--pp", 3, "--cuts", "bend,update").expect(0).stdout
    assert 'loop "refine": 3 slots, 3 rounds for an iteration, at most 6 iterations' in summary
    for form in ("text", "dot", "json"):
        assert "verdict" in sortie("graph", job, "--pp", 2, "--format", form).expect(0).stdout
    sortie("verify", job, "--pp", 2, "--mp", 2).expect(0)


INNER = 'task { name: "inner" type: COND carry { name: "z" first: "x" next: "z" last: "y" } '
REFUSALS = [
    ("data {", 'optimizer { name: "sgd" } data {', "a job with an optimizer cannot"),
    ("max_iterations: 10", "", "needs max_iterations"),
    ("max_iterations: 10", "max_iterations: 0", "needs max_iterations"),
    ("type: COND", "", "needs `type: COND`"),
    ('carry { name: "x" first: "start" next: "more" last: "result" }', "", "carries nothing"),
    ('next: "more"', "", "needs a name, a first and a next"),
    ('next: "more"', 'next: "mor"', 'undefined tensor "mor". Did you mean "more"?'),
    ('first: "start"', 'first: "more"', "exists only within loop"),
    ("max_iterations", 'until: "more" max_iterations', "BOOL"),
    ('fetch: "result"', 'fetch: "more"', '"more" exists only within loop "loop"'),
    ('["x", "one"]', '["x", "result"]', "exists only after it"),
    ('type: "add"', 'type: "greater"', "dtype and shape of the carry's first value"),
    ('name: "step"', 'name: "step" type: AMPLIFIER', "must be a COMPUTE task"),
    ("fetch:", 'edge { from: "step" to: "loop" buffer: 2 } fetch:', "cannot have a buffer"),
    (
        "fetch:",
        'task { op { type: "relu" inputs: "more" outputs: "stray" } } fetch:',
        "read that carry's `last`",
    ),
    (
        'outputs: "more" }',
        'outputs: "more" } op { type: "mean" inputs: "x" outputs: "loss" }',
        "a loss cannot be in loop",
    ),
    (
        'task { name: "step" op { type: "add" inputs: ["x",',
        INNER + 'max_iterations: 2 } task { name: "step" op { type: "add" inputs: ["y",',
        "are nested",
    ),
    (
        "fetch:",
        "task { type: AMPLIFIER reply_up_per_steps: 2 "
        'op { type: "relu" inputs: "start" outputs: "twice" } } fetch:',
        "only after a job's last loop",
    ),
    (
        "max_iterations",
        'op { type: "greater" inputs: ["x", "one"] outputs: "done" } until: "done" '
        'carry { name: "c" first: "one" next: "c" last: "l" } max_iterations',
        "rows leave loop",
    ),
]


@pytest.mark.parametrize(("old", "new", "cause"), REFUSALS)
def test_what_a_loop_cannot_do_is_refused_by_name(add_one, old, new, cause):
    assert ADD_ONE.count(old) == 1
    add_one.write_text(ADD_ONE.replace(old, new))
    sortie("check", add_one).expect(2, f"{add_one}:", cause)
