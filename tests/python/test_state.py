"""Checkpoints hold the state of Python tasks, or say that they do not."""

import collections
import dataclasses
import functools
import itertools
import os
import random
import sys
import threading

import numpy as np
import pytest

import sortie
from sortie import Operator, TensorType

ROWS = np.sin(np.arange(42, dtype=np.float32)).reshape(14, 3)
CALLS = 0


def job_with(*functions, **keywords) -> sortie.Job:
    """Each function gets a task of its own, between the data and a trained layer."""
    job = sortie.Job(data={"batch_size": 7}, optimizer={"name": "sgd", "lr": 0.1})
    x = y = job.input("x", [-1, 3])
    for index, function in enumerate(functions):
        op = Operator(function, returns=lambda x: x, **keywords)
        y = job.task(f"own{index}").op(op, y)
    head = job.task("head")
    job.loss(head.op("mse", head.op("linear", y, job.param("w", [3, 3])), x))
    return job


def stream_from(source) -> sortie.Job:
    job = sortie.Job(data={"batch_size": 4}, optimizer={"name": "sgd", "lr": 0.1})
    x = job.task("read").op(Operator(source, returns=TensorType("float32", [-1, 3])))
    head = job.task("head")
    job.loss(head.op("mse", head.op("linear", x, job.param("w", [3, 3])), x))
    return job


def train(job, out, steps, **options) -> sortie.Result:
    options = {"data": ROWS, "checkpoint_every": 2, "resume": True, "quiet": True} | options
    return sortie.run(job, out=out, steps=steps, **options)


def assert_resumes(make, folder, **options):
    """`make` builds the job anew, as a new process would."""
    train(make(), folder / "parts", 2, **options)
    resumed = train(make(), folder / "parts", 5, **options)
    whole = train(make(), folder / "whole", 5, **options)
    np.testing.assert_array_equal(resumed.weights["w"], whole.weights["w"])
    assert resumed.finished == whole.finished


class Drift:
    def __init__(self):
        self.total = np.zeros(3, np.float32)

    def __call__(self, x):
        self.total += x.sum(axis=0)
        return x + self.total

    def finish(self):
        return self.total.tolist()


class HookedDrift(Drift):
    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_hooks_give_each_replica_its_own_state_back(tmp_path):
    assert_resumes(lambda: job_with(HookedDrift()), tmp_path, dp=2)
    with pytest.raises(sortie.InputError, match='task "own0" has its own state on each replica'):
        train(job_with(HookedDrift()), tmp_path / "parts", 6)


def test_a_methods_object_has_the_hooks_and_validation_shares_it(tmp_path):
    def make():
        job = job_with(functools.partial(HookedDrift().__call__))
        job.validation.every = 1
        return job

    assert_resumes(make, tmp_path, validation=ROWS)


def test_one_callable_cannot_take_the_states_of_two_ranks(tmp_path):
    def make(pp):
        job = job_with(*[HookedDrift()] * 2)
        for task, stage in zip(job.program.task, (0, pp - 1, pp - 1), strict=True):
            task.stage = stage
        return job

    train(make(2), tmp_path, 2, pp=2)
    with pytest.raises(sortie.InputError, match="one state on rank 0 and another on rank 1"):
        train(make(1), tmp_path, 4)


def test_draws_from_global_generators_go_on(tmp_path):
    def make():
        random.seed(1)
        np.random.seed(2)
        return job_with(lambda x: x * random.random() + np.random.rand())

    assert_resumes(make, tmp_path)


def test_a_source_with_hooks_goes_on_in_its_stream(tmp_path):
    class Reader:
        def __init__(self):
            self.random = np.random.default_rng(0)

        def __call__(self, rows):
            return self.random.normal(size=(rows, 3))

        def state_dict(self):
            return self.random.bit_generator.state

        def load_state_dict(self, state):
            self.random.bit_generator.state = state

    assert_resumes(lambda: stream_from(Reader()), tmp_path, data=None)


def test_a_source_without_hooks_must_go_by_its_context(tmp_path):
    def by_row(rows):
        return np.full((rows, 3), np.sin(sortie.context().first_row))

    def from_the_world(rows):
        return np.frombuffer(os.urandom(rows * 3), np.uint8).reshape(rows, 3) / 256

    assert_resumes(lambda: stream_from(by_row), tmp_path, data=None)
    train(stream_from(from_the_world), tmp_path / "out", 2, data=None)
    with pytest.raises(sortie.InputError, match="a source that neither goes by"):
        train(stream_from(from_the_world), tmp_path / "out", 4, data=None)


def in_a_closure():
    seen = []
    return lambda x: (seen.append(1), x * len(seen))[1]


def in_a_global(x):
    global CALLS
    CALLS += 1
    return x * CALLS


def in_a_module(x):
    import test_state

    test_state.CALLS += 1
    return x


def in_a_default(x, *, seen=collections.Counter()):  # noqa: B006
    seen["calls"] += 1
    return x


class InAClass:
    calls = 0

    def __call__(self, x):
        type(self).calls += 1
        return x


STATEFUL = {
    "attribute": Drift,
    "closure": in_a_closure,
    "global": lambda: lambda x: in_a_global(x),
    "module": lambda: in_a_module,
    "default": lambda: in_a_default,
    "class": InAClass,
    "generator": lambda: functools.partial(lambda g, x: x * next(g), (n for n in range(99))),
    "iterator": lambda: functools.partial(lambda i, x: x * next(i), itertools.count()),
    "random": lambda: functools.partial(lambda r, x: x * r.random(), np.random.default_rng(0)),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_state_without_hooks_is_refused_wherever_it_lies(kind, tmp_path, capfd):
    train(job_with(STATEFUL[kind]()), tmp_path, 2)
    assert capfd.readouterr().err.count("cannot be resumed") == 1
    with pytest.raises(sortie.InputError, match=r'task "own0".*state_dict.*stateless=True'):
        train(job_with(STATEFUL[kind]()), tmp_path, 4)
    assert len(train(job_with(STATEFUL[kind](), stateless=True), tmp_path, 4).metrics["loss"]) == 4


@dataclasses.dataclass
class Unchanging:
    table: np.ndarray
    lock: object = dataclasses.field(default_factory=threading.Lock)

    @property
    def shift(self):
        return self.table[0]

    def __call__(self, x):
        with self.lock:
            print(end="", file=sys.stderr)
            return x + self.shift + np.random.default_rng(sortie.context().step).random()


def test_what_keeps_nothing_resumes_unmarked_and_on_any_mesh(tmp_path, capfd):
    ROWS.tofile(tmp_path / "table")
    table = np.memmap(tmp_path / "table", np.float32, "r")
    root = functools.lru_cache(lambda n: n**0.5)
    functions = (np.tanh, lambda x: x * root(2) + ROWS[0], Unchanging(table))
    assert_resumes(lambda: job_with(*functions), tmp_path)
    assert "resumed" not in capfd.readouterr().err
    assert (
        "op_states" not in (tmp_path / "parts/checkpoints/step-00000005/manifest.json").read_text()
    )


def test_arrays_are_the_same_data_in_any_order_and_other_data_with_any_change(tmp_path):
    job = job_with()
    job.input("unread", [-1, 3])
    data = {"x": np.tile(ROWS, (50, 1)), "unread": np.tile(ROWS, (50, 1))}
    train(job, tmp_path, 2, data=data)
    train(job, tmp_path, 4, data=dict(reversed(data.items())))
    data["x"][1, 1] += 1
    with pytest.raises(sortie.InputError, match="data has other contents"):
        train(job, tmp_path, 6, data=data)


def test_arrays_resume_a_finished_run_and_other_first_weights_do_not(tmp_path):
    first = {"w": np.eye(3)}
    trained = train(job_with(), tmp_path, 2, weights=first).weights
    np.testing.assert_equal(train(job_with(), tmp_path, 2, weights=first).weights, trained)
    with pytest.raises(sortie.InputError, match="another job"):
        train(job_with(), tmp_path, 2, weights=first, data=ROWS + 1)
    with pytest.raises(sortie.InputError, match="first weights"):
        train(job_with(), tmp_path, 4, weights={"w": -np.eye(3)})
    train(job_with(), tmp_path, 4, weights=first)


def test_checkpoints_by_the_clock_hold_state(tmp_path):
    timed = {"checkpoint_every": None, "checkpoint_minutes": 1e-9}
    assert_resumes(lambda: job_with(HookedDrift()), tmp_path, **timed)


def test_the_result_is_that_of_the_folder_that_the_run_locked(tmp_path):
    def move(x):
        if sortie.context().step == 2:
            (tmp_path / "out").rename(tmp_path / "moved")
            (tmp_path / "other").rename(tmp_path / "out")
        return x

    other = train(job_with(), tmp_path / "other", 1).weights
    result = train(job_with(move, stateless=True), tmp_path / "out", 3)
    assert result.out == tmp_path / "moved"
    assert list(result.metrics["step"]) == [1, 2, 3]
    assert (result.weights["w"] != other["w"]).any()


def editing(path, step, in_validation):
    """Cuts the file short within a step, or within its validation."""
    calls = collections.Counter()

    def edit(x):
        calls[sortie.context().step] += 1
        if sortie.context().step == step and calls[step] == 1 + in_validation:
            os.truncate(path, 20)
        return x

    return edit


@pytest.mark.parametrize(("name", "saved"), [("train.csv", 2), ("held.csv", 3)])
def test_a_step_that_meets_changed_data_updates_nothing(name, saved, tmp_path):
    files = {"data": tmp_path / "train.csv", "validation": tmp_path / "held.csv"}

    def start(out, step):
        for path in files.values():
            np.savetxt(path, ROWS, delimiter=",")
        job = job_with(editing(tmp_path / name, step, name == "held.csv"), stateless=True)
        job.validation.every = 1
        return train(job, tmp_path / out, 5, micro_batches=1, checkpoint_every=9, **files)

    with pytest.raises(sortie.RunError, match=f"{name}: the file changed.*{saved}, which is saved"):
        start("parts", 3)
    resumed, whole = start("parts", 0), start("whole", 0)
    np.testing.assert_array_equal(resumed.weights["w"], whole.weights["w"])
    np.testing.assert_array_equal(resumed.metrics["loss"], whole.metrics["loss"])


def test_state_that_has_met_changed_data_is_not_saved(tmp_path):
    path = tmp_path / "train.csv"
    np.savetxt(path, ROWS, delimiter=",")
    job = job_with(HookedDrift(), editing(path, 4, False))
    with pytest.raises(sortie.RunError, match="the file changed.*has run on the changed data"):
        train(job, tmp_path / "out", 5, data=path)
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-00000002"]
