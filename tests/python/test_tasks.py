"""Python callables as tasks."""

import gc
import linecache
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sortie
from sortie import Operator, TensorType

ROWS = np.arange(21, dtype=np.float32).reshape(7, 3) / 10
NUMBERS = TensorType("int64", [-1])


def through(function, **op) -> sortie.Job:
    """A built-in task, and then `function` in a task of its own."""
    job = sortie.Job(data={"batch_size": 4}, schedule={"micro_batches": 3})
    x = job.task("first").op("identity", job.input("x", [-1, 3]))
    outputs = job.task("mine").op(function, x, **({"outputs": ["y"]} | op))
    job.fetch(*outputs)
    return job


def run(job, **options) -> sortie.Result:
    return sortie.run(job, data=ROWS, quiet=True, **options)


class Tally:
    def __init__(self):
        self.rows = 0

    def __call__(self, x):
        assert len(x) > 0
        self.rows += len(x)
        return x.argmax(axis=1), x[:, ::-1], x > 1

    def finish(self):
        return sortie.__name__, self.rows


def test_a_closure_takes_attributes():
    shift = np.float32(3)
    result = run(through(lambda x, *, power: x**power + shift, power=2), pp=2)
    np.testing.assert_allclose(result.outputs["y"], ROWS**2 + 3, rtol=1e-6)


@pytest.mark.parametrize(("mesh", "rows"), [({}, [7]), ({"dp": 2, "pp": 2}, [4, 3])])
def test_each_rank_has_its_own_state_and_probing_leaves_no_trace(mesh, rows):
    result = run(through(Tally(), outputs=["top", "flipped", "large"]), **mesh)
    np.testing.assert_array_equal(result.outputs["top"], [2] * 7)
    np.testing.assert_array_equal(result.outputs["flipped"], ROWS[:, ::-1])
    np.testing.assert_array_equal(result.outputs["large"], ROWS > 1, strict=True)
    assert result.finished == {"mine": [("sortie", count) for count in rows]}


def test_tensors_pass_without_a_copy_and_inputs_are_read_only():
    written, read = [], []

    def write(x, out):
        written.append(out.ctypes.data)
        np.negative(x, out=out)

    def look(y):
        read.append(y.ctypes.data)
        assert not y.flags.writeable

    job = through(Operator(write, returns=lambda x: x, in_place=True))
    job.task("look").op(look, "y", outputs=0)
    np.testing.assert_array_equal(run(job).outputs["y"], -ROWS)
    assert read == written
    assert len(read) == 6


def test_a_view_that_is_kept_stays_readable():
    kept = []
    job = through(lambda x: kept.append(x[-1]), outputs=0)
    job.task("weights").op(kept.append, job.param("w", [1 << 20], init={"constant": 2}), outputs=0)
    run(job)
    gc.collect()
    assert {float(view.sum()) for view in kept if view.size > 3} == {2.0**21}
    assert any(np.array_equal(view, ROWS[-1]) for view in kept)


def test_other_libraries_come_and_go_through_dlpack():
    class Foreign:
        def __init__(self, source):
            self.array = np.from_dlpack(source)

        def __dlpack__(self, **how):
            return (self.array * 2)[:, ::2].__dlpack__(**how)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    result = run(through(Operator(lambda foreign: foreign, convert=Foreign)))
    np.testing.assert_array_equal(result.outputs["y"], ROWS[:, ::2] * 2)


def test_bfloat16_is_rounded_to_nearest_even():
    job = through(Operator(lambda x: x, returns=TensorType("bfloat16", [-1, 3])))
    data = np.array([[1 + 2**-8, 1 + 3 * 2**-8, np.nan]], np.float32)
    np.testing.assert_array_equal(sortie.run(job, data=data).outputs["y"], [[1, 1 + 2**-6, np.nan]])


def count_to_ten(rows):
    first = sortie.context().first_row
    return np.arange(first, min(first + rows, 10)) if first < 10 else None


@pytest.mark.parametrize("mesh", [{}, {"pp": 2, "mp": 2}])
def test_a_stream_runs_from_a_source_through_a_filter(mesh):
    job = sortie.Job(data={"batch_size": 4})
    numbers = job.task("count").op(Operator(count_to_ten, returns=NUMBERS))
    odd = Operator(lambda n: n[n % 2 == 1], changes_rows=True)
    job.fetch(job.task("filter").op(odd, numbers, outputs="odd"))
    assert sortie.run(job, **mesh).outputs["odd"].tolist() == [1, 3, 5, 7, 9]


def test_on_one_rank_a_task_needs_no_pickling():
    batches, seen = (np.array([n]) for n in range(3)), []
    job = sortie.Job()
    numbers = job.task("source").op(Operator(lambda rows: next(batches), returns=NUMBERS))
    job.task("sink", type="sink").op(lambda n: seen.extend(n.tolist()), numbers, outputs=0)
    sortie.run(job)
    assert seen == [0, 1, 2]
    with pytest.raises(sortie.InputError, match=r"task 'source' cannot be sent.*generator"):
        sortie.run(job, pp=2)


def trained(activation) -> sortie.Job:
    job = sortie.Job(data={"batch_size": 7}, optimizer={"name": "sgd", "lr": 0.5}, steps=3)
    x = job.input("x", [-1, 3])
    h = job.task("body").op("linear", x, job.param("w", [3, 3]))
    head = job.task("head")
    job.loss(head.op("mse", head.op(activation, h), x))
    return job


def test_a_gradient_trains_as_the_built_in_one_does():
    tanh = Operator(np.tanh, gradient=lambda xs, ys, grads: grads[0] * (1 - ys[0] ** 2))
    expected = run(trained("tanh"))
    result = run(trained(tanh), pp=2, micro_batches=9)
    np.testing.assert_allclose(result.weights["w"], expected.weights["w"], atol=1e-6)
    np.testing.assert_allclose(result.metrics["grad_norm"], expected.metrics["grad_norm"], 1e-5)
    with pytest.raises(sortie.InputError, match="gradient"):
        sortie.check(trained(np.tanh), data=ROWS)


def test_verify_finds_a_task_that_depends_on_the_mesh():
    with pytest.raises(sortie.RunError, match=r'(?s)differs from one rank.*in task "mine"'):
        sortie.verify(through(lambda x: x + sortie.context().rank), data=ROWS, pp=2, quiet=False)


def test_a_job_file_names_its_operators(tmp_path):
    through("halve").save(tmp_path / "job.pbtxt")
    job = sortie.load(tmp_path / "job.pbtxt")
    job.operators["halve"] = lambda x: x / 2
    np.testing.assert_array_equal(run(job).outputs["y"], ROWS / 2)


def fail_in_step_two(x):
    if sortie.context().step == 2:
        raise KeyError("no such row")
    return x


@pytest.mark.parametrize("pp", [1, 2])
def test_an_exception_names_its_rank_and_shows_its_traceback(pp):
    with pytest.raises(sortie.RunError) as raised:
        run(through(fail_in_step_two), pp=pp)
    line, _, traceback = str(raised.value).partition("\n")
    assert line.startswith(f"rank {pp - 1} failed")
    assert 'step 2, task "mine", computing "y": KeyError: \'no such row\'' in line
    assert 'in fail_in_step_two\n    raise KeyError("no such row")' in traceback
    assert traceback.count("File ") == 1


def test_an_error_does_not_depend_on_what_the_launcher_prints(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, os\natexit.register(os.write, 2, b'sortie: rank 0 failed\\n')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(sortie.RunError, match=r"(?s)^giving up after 1 restart: rank 1.*raise Key"):
        run(through(fail_in_step_two), pp=2, max_restarts=1)


@pytest.mark.parametrize(("command", "who"), [("run", "the launcher"), ("carrier", r"rank \d")])
def test_a_worker_that_cannot_import_says_why(command, who, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif {command!r} in sys.argv: sys.modules['sortie._worker'] = None"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(sortie.RunError, match=rf"(?s)^{who}.*ModuleNotFoundError: .*_worker"):
        run(through(lambda x: x), pp=2)


def test_a_traceback_shows_the_lines_of_a_notebook(monkeypatch):
    source = "def task(x):\n    return x.no_such_thing\n"
    monkeypatch.setitem(linecache.cache, "<cell 7>", (0, None, source.splitlines(True), "<cell 7>"))
    cell = {"__name__": "__main__"}
    exec(compile(source, "<cell 7>", "exec"), cell)
    with pytest.raises(sortie.RunError, match=r'"<cell 7>", line 2, in task\s+return x.no_such'):
        run(through(Operator(cell["task"], returns=lambda x: x)), pp=2)


def test_a_restart_resumes_from_the_checkpoint(tmp_path):
    def fail_once(x):
        if sortie.context().step == 3 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("a passing fault")
        return x

    job = trained(Operator(fail_once, gradient=lambda xs, ys, grads: grads))
    result = run(job, out=tmp_path / "out", checkpoint_every=1, max_restarts=1)
    assert (tmp_path / "failed").exists()
    np.testing.assert_array_equal(result.weights["w"], run(trained("identity")).weights["w"])


@pytest.fixture
def handle_sigint():
    before = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    "handler", [signal.default_int_handler, signal.SIG_IGN, signal.SIG_DFL, lambda *_: None]
)
def test_a_stuck_task_gets_an_exception(handle_sigint, handler):
    handle_sigint(handler)
    stuck = Operator(lambda x: time.sleep(60), returns=lambda x: x)
    with pytest.raises(sortie.RunError, match=r"(?s)progress.*time\.sleep\(60\)"):
        run(through(stuck), stall_timeout=1)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_scripts_own_handler_still_gets_ctrl_c(handle_sigint):
    heard = []

    def interrupt(x):
        signal.raise_signal(signal.SIGINT)
        return x

    handle_sigint(lambda number, _: heard.append(number))
    result = run(through(Operator(interrupt, returns=lambda x: x)))
    assert set(heard) == {signal.SIGINT}
    np.testing.assert_array_equal(result.outputs["y"], ROWS)


def test_a_task_that_is_stuck_on_another_thread_is_announced(capfd):
    def wait_to_be_announced(x):
        said, deadline = "", time.monotonic() + 60
        while "once its task returns" not in said and time.monotonic() < deadline:
            time.sleep(0.05)
            said += capfd.readouterr().err
        announcements.append(said)
        return x

    announcements = []
    job = through(Operator(wait_to_be_announced, returns=lambda x: x))
    with ThreadPoolExecutor(1) as pool, pytest.raises(sortie.RunError):
        pool.submit(run, job, stall_timeout=1).result()
    assert "progress" in announcements[0]


SAME = TensorType("float32", [-1, 3])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, :2], r"has shape \[2, 2\], but \[2, 3\] is planned"),
        (lambda x: x[1:], "changes_rows=True"),
        (lambda x: None, "returned None"),
        (lambda x: (x, x), "2 outputs instead of 1"),
        (lambda x: x * 1j, "holds complex64, and float32 is needed"),
        (lambda x: x.fill(0), "read-only"),
    ],
)
def test_a_wrong_result_stops_the_run(function, message):
    with pytest.raises(sortie.RunError, match=message):
        run(through(Operator(function, returns=SAME)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x.T, "Only the first axis may vary"),
        (lambda x: None, "outputs=0"),
        (lambda x: x.astype(np.int16), "no dtype int16"),
        (lambda x: 1 / 0, r"(?s)probing.*returns=.*Traceback.*1 / 0"),
        (lambda x, lock=threading.Lock(): x, "cannot be copied"),  # noqa: B008
        (Operator(np.exp, returns=("float32", [-1, 3])), "must be one sortie.TensorType"),
    ],
)
def test_types_that_cannot_be_found_are_refused(function, message):
    with pytest.raises(sortie.InputError, match=message):
        sortie.check(through(function), data=ROWS)


def test_the_gil_is_free_while_the_rank_works():
    """With switching off, the other thread can run only where this one lets go of the GIL."""
    calls, seen_at = [], []
    first_call = threading.Event()

    def source(rows):
        calls.append(rows)
        first_call.set()
        return None if seen_at else [0]

    def watch():
        first_call.wait()
        seen_at.append(len(calls))

    job = sortie.Job(steps=10**6)
    numbers = job.task("source").op(Operator(source, returns=NUMBERS))
    job.task("sink").op(len, numbers, outputs=0)
    interval = sys.getswitchinterval()
    watcher = threading.Thread(target=watch)
    watcher.start()
    sys.setswitchinterval(1000)
    try:
        sortie.run(job, quiet=True)
    finally:
        sys.setswitchinterval(interval)
        first_call.set()
        watcher.join()
    assert seen_at[0] < 10**6


def test_a_task_trains_beside_parameter_servers():
    tanh = Operator(np.tanh, gradient=lambda xs, ys, grads: grads[0] * (1 - ys[0] ** 2))
    result = run(trained(tanh), updater="remote", servers=1)
    np.testing.assert_allclose(result.weights["w"], run(trained("tanh")).weights["w"], atol=1e-6)


def test_a_task_takes_rows_of_varying_length():
    job = sortie.Job(data={"batch_size": 2})
    x = job.input("x", [-1, 3], lengths="n")
    task = job.task("mine")
    padded = task.op("pad", x, "n")
    total = task.op(lambda x, n: x.cumsum(1)[np.arange(len(n)), n - 1], padded, "n")
    job.fetch(total)
    result = sortie.run(job, data={"x": np.ones((4, 3)), "n": [1, 2, 3, 1]})
    assert result.outputs[total].tolist() == [1, 2, 3, 1]
