"""Whole scripts: signals, launchers, and other libraries in the same process."""

import os
import signal
import sys
from pathlib import Path

import pytest

import sortie
from harness import Process, case_job, kept_port, state_of, wait_until

PRELUDE = """
import pathlib, sys, time
import numpy as np
import sortie

def job_with(function):
    job = sortie.Job(data={"batch_size": 4}, optimizer={"name": "sgd"})
    x = job.input("x", [-1, 1])
    if function is not None:
        x = job.task("mine").op(sortie.Operator(function, returns=lambda x: x), x)
    h = job.task("body").op("linear", x, job.param("w", [1, 1], init={"constant": 1}))
    job.loss(job.task("head").op("mean", h))
    return job

DATA = np.arange(4.0)[:, None]
"""


def script(folder: Path, text: str) -> Path:
    """It has no main guard."""
    path = folder / "script.py"
    path.write_text(PRELUDE + text)
    return path


def environment(folder: Path, **variables: object) -> dict:
    (folder / "tmp").mkdir(exist_ok=True)
    package = Path(sortie.__file__).parents[1]
    return {"PYTHONPATH": package, "TMPDIR": folder / "tmp", **variables}


def python(path: Path, **variables: object) -> Process:
    return Process(
        path,
        binary=Path(sys.executable),
        env=environment(path.parent, **variables),
        cwd=path.parent,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


CATCHING = """
try:
    sortie.run({}, data=DATA, steps=10**9, {})
except KeyboardInterrupt:
    print(sortie.run(job_with(None), data=DATA).metrics["loss"])
"""


@pytest.mark.parametrize("pp", [1, 2])
def test_ctrl_c_ends_a_blocked_task_and_the_script_goes_on(tmp_path, pp):
    job = "job_with(lambda x: (pathlib.Path('blocked').touch(), time.sleep(3600)))"
    with python(script(tmp_path, CATCHING.format(job, f"pp={pp}, no_save=True"))) as process:
        wait_until((tmp_path / "blocked").exists, "the task blocks")
        # CPython sleeps through a signal that arrives just before the system call.
        wait_until(lambda: state_of(process.pid) == "S", "the script sleeps")
        os.kill(process.pid, signal.SIGINT)
        assert process.end().expect(0).stdout == "[1.5]\n"
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize(("function", "pp"), [("None", 2), ("abs", 1), ("abs", 2)])
def test_ctrl_c_at_a_terminal_saves_a_checkpoint(tmp_path, function, pp):
    text = CATCHING.format(f"job_with({function})", f"pp={pp}, out='out'")
    with python(script(tmp_path, text)) as process:
        process.wait_for_first_step(tmp_path / "out")
        os.killpg(process.pid, signal.SIGINT)
        assert process.end().expect(0, "which is saved").stdout == "[1.5]\n"
    assert list((tmp_path / "out/checkpoints").glob("step-*/manifest.json"))


def test_a_killed_script_leaves_no_process(tmp_path):
    text = CATCHING.format("job_with(abs)", "pp=2, out='out'")
    with python(script(tmp_path, text)) as process:
        process.wait_for_first_step(tmp_path / "out")
        assert len(process.ranks()) == 2
        os.kill(process.pid, signal.SIGKILL)
        process.end()


def test_a_task_that_crashes_its_process_is_named(tmp_path):
    text = "import os\nsortie.run(job_with(lambda x: os._exit(9)), data=DATA, pp=2)"
    with python(script(tmp_path, text)) as process:
        assert "sortie.RunError: rank 0 failed first" in process.end().expect(1).last_line


TWO_RUNS = """
for factor in (2, 4):
    result = sortie.run(job_with(lambda x: x * factor), data=DATA, quiet=True)
    print(result.rank, result.metrics.get("loss"))
"""


@pytest.fixture
def port():
    with kept_port() as kept:
        yield kept


def test_under_a_launcher_the_script_is_one_rank(tmp_path, port):
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    path = script(tmp_path, TWO_RUNS)
    with python(path, RANK=0, **common) as first, python(path, RANK=1, **common) as second:
        assert first.end().expect(0).stdout == "0 [3.]\n0 [6.]\n"
        assert second.end().expect(0).stdout == "1 None\n1 None\n"


def run_script(path: Path, *flags: object) -> Process:
    variables = environment(path.parent, SORTIE_PYTHON=sys.executable)
    return Process("run", *flags, path, env=variables, cwd=path.parent)


def test_the_flags_of_run_override_those_of_the_script(tmp_path):
    text = "print(len(sortie.run(job_with(abs), data=DATA, steps=1).metrics.get('step', [])))"
    with run_script(script(tmp_path, text), "--pp", 2, "--steps", 3, "--out", "out") as process:
        assert sorted("".join(process.end().expect(0).stdout.split())) == ["0", "3"]
    assert sortie.load(tmp_path / "out/job.pbtxt").mesh.pp == 2


def test_a_script_of_one_rank_is_told_its_threads_too(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    text = "import os\nprint(int(os.environ['OMP_NUM_THREADS']) <= len(os.sched_getaffinity(0)))"
    with run_script(script(tmp_path, text)) as process:
        assert process.end().expect(0).stdout == "True\n"


def test_run_names_the_rank_whose_task_raised(tmp_path):
    text = "sortie.run(job_with(lambda x: x * (1 / (sortie.context().rank - 1))), data=DATA)"
    with run_script(script(tmp_path, text), "--dp", 2) as process:
        ended = process.end().expect(1, "in <lambda>")
    assert "rank 1 failed first" in ended.last_line
    assert "ZeroDivisionError" in ended.last_line
    assert "PeerFailure" not in ended.stderr


def test_run_shows_one_traceback_if_all_ranks_fail(tmp_path):
    text = "sortie.run(job_with(abs), data=DATA, schedule='none')"
    with run_script(script(tmp_path, text), "--dp", 3) as process:
        ended = process.end().expect(2, text)
    assert ended.stderr.count("Traceback") == 1
    assert "failed first, with exit status 2: --schedule" in ended.last_line


@pytest.mark.parametrize("protobuf_first", [True, False])
def test_pythons_protobuf_works_in_the_same_process(tmp_path, protobuf_first):
    imports = ["from google.protobuf import descriptor_pb2", "import sortie"]
    path = tmp_path / "script.py"
    path.write_text(
        "\n".join(imports if protobuf_first else imports[::-1])
        + f"\nprint(sortie.load({str(case_job('mlp'))!r}).steps)"
        + "\nprint(descriptor_pb2.FileDescriptorProto(name='a').SerializeToString().hex())"
    )
    with python(path) as process:
        assert process.end().expect(0).stdout == "5\n0a0161\n"
