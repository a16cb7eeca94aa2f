"""What the commands print and write."""

import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import struct
import termios

import pytest

from check_cases import compare_output, read_metrics
from harness import CASES, DEADLINE_S, ROOT, Process, case_job, sortie

COMMANDS = ["run", "carrier", "check", "graph", "verify"]


def contents(folder) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def result_of(out) -> tuple:
    return [step["loss"] for step in read_metrics(out)], (out / "model.safetensors").read_bytes()


def test_help_and_version_go_to_standard_output():
    assert re.fullmatch(r"sortie \d+\.\d+\.\d+\n", sortie("--version").expect(0).stdout)
    overview = sortie("--help").expect(0).stdout
    assert all(command in overview for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_flag_in_the_help(command):
    flags = set(re.findall(r"--[a-z-]+", sortie(command, "--help").expect(0).stdout))
    assert {"--dp", "--micro-batches", "--seed", "--v"} <= flags
    assert flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/command-line.md").read_text()))


def test_check_sums_up_the_plan_and_writes_nothing(job, tmp_path):
    before = contents(tmp_path)
    ended = sortie("check", job.path, "--pp", 3, cwd=tmp_path, env={"TMPDIR": tmp_path}).expect(0)
    assert all(word in ended.stdout for word in ["1f1b", "embed", "middle", "head"])
    assert ended.stderr == ""
    assert contents(tmp_path) == before


def test_graph_prints_text_by_default_and_dot_on_request(job):
    text = sortie("graph", job.path, "--pp", 2).expect(0).stdout
    assert text == sortie("graph", job.path, "--pp=2", "--format=text").expect(0).stdout
    assert all(word in text for word in ["forward", "backward", "buffer"])
    dot = sortie("graph", job.path, "--pp", 2, "--format", "dot").expect(0).stdout
    assert dot.startswith("digraph")
    assert "->" in dot


def test_a_full_disk_is_a_failure(job):
    with open("/dev/full", "w") as full:
        sortie("graph", job.path, stdout=full).expect(1, "standard output")


def stages_of_tasks(job, *flags) -> list[int]:
    plan = json.loads(sortie("graph", job.path, "--format", "json", *flags).expect(0).stdout)
    return [task["stage"] for task in plan["tasks"]]


def test_pins_move_with_the_number_of_stages(job):
    job.pin(embed=0, middle=1, head=2).append("mesh { pp: 3 }")
    assert stages_of_tasks(job) == [0, 1, 2]
    assert stages_of_tasks(job, "--pp", 2) == [0, 0, 1]
    assert stages_of_tasks(job, "--pp", 1) == [0, 0, 0]


def test_pins_of_a_job_without_a_mesh_mean_the_flags_stages(job):
    assert stages_of_tasks(job.pin(embed=0, middle=1, head=1), "--pp", 2) == [0, 1, 1]


def test_the_last_of_a_repeated_flag_counts(job):
    assert stages_of_tasks(job, "--pp", 1, "--pp", 3) == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "env"), [(["--v", 3], {}), (["--v=3"], {}), ([], {"GLOG_v": 3})], ids=str
)
def test_level_three_explains_the_derivation(flags, env):
    mesh = ["--dp", 2, "--pp", 2, "--mp", 2]
    trace = sortie("check", case_job("mlp"), *mesh, *flags, env=env).expect(0).stderr
    assert "rank 5 = (dp=1, pp=0, sharding=0, mp=1)" in trace
    assert re.search(r"task \d+ forward -> interceptor \d+ on rank 5", trace)
    assert re.search(r'edge \d+ -> \d+ \(forward on rank 7\) buffer=\d+, because it reads "', trace)


def test_a_huge_mesh_is_explained_in_part():
    trace = sortie("check", case_job("mlp"), "--dp", 4096, "--v", 3).expect(0).stderr
    assert "rank 63 = " in trace
    assert "rank 64 = " not in trace
    assert "64 of 4096 ranks" in trace


def test_level_four_prints_what_each_pass_has_made():
    def trace(level: int) -> str:
        return sortie("check", case_job("mlp"), "--mp", 2, "--v", level).expect(0).stderr

    passes = re.findall(r"\] after (\w+):", printed := trace(4))
    assert (passes[0], passes[-1]) == ("read_program", "verify")
    assert printed.index("= reshard(") < printed.index("after lower_reshards:")
    assert printed.index("after derive_graph:") < printed.index("= start all_reduce(")
    assert "after read_program" not in trace(3)


def test_level_three_traces_every_rank_and_leaves_no_log_file(job, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    env = {"TMPDIR": logs, "GLOG_log_dir": logs}
    ended = sortie("run", job.path, "--pp", 2, "--v", 3, env=env)
    ended.expect(0, "rank 0 = ", "rank 1 = ", "DATA_IS_READY", "DATA_IS_USELESS", " waits for ")
    assert contents(logs) == {}
    assert "DATA_IS_READY" not in sortie("run", job.path, "--pp", 2).expect(0).stderr


def test_nothing_is_overwritten_unless_asked(job, out):
    sortie("run", job.path, "--out", out).expect(0)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    for command in ["run", "carrier"]:
        sortie(command, job.path, "--out", out, "--steps", 1).expect(2, str(out), "--overwrite")
    sortie("run", job.path, "--out", out / "notes.txt", "--overwrite").expect(2, "notes.txt")
    assert contents(out) == before

    sortie("run", job.path, "--out", out, "--steps", 1, "--pp", 2, "--overwrite").expect(0)
    assert len(read_metrics(out)) == 1
    assert (out / "notes.txt").read_text() == "mine"


def test_the_saved_job_reproduces_the_run_from_anywhere(job, tmp_path):
    job.pin(embed=0, middle=1, head=2).append("mesh { pp: 3 }")
    job.replace("batch_size: 8", "batch_size: 8 shuffle: true")
    flags = ["--dp", 2, "--pp", 2, "--micro-batches", 3, "--steps", 5, "--seed", 7]
    sortie("run", job.path.name, "--out", "first", *flags, cwd=tmp_path).expect(0)
    sortie("run", tmp_path / "first/job.pbtxt", "--out", tmp_path / "again", cwd="/").expect(0)
    sortie("run", job.path, "--out", tmp_path / "reseeded", *flags, "--seed", 8).expect(0)

    assert len(read_metrics(tmp_path / "again")) == 5
    assert result_of(tmp_path / "again") == result_of(tmp_path / "first")
    assert result_of(tmp_path / "reseeded") != result_of(tmp_path / "first")


def test_odd_paths_reach_the_ranks_unchanged(tmp_path):
    folder = """-a "job" $(of) it's é"""
    shutil.copytree(CASES / "sparse", tmp_path / folder)
    flags = ["--pp", 2, f"--out={folder}/out"]
    sortie("run", *flags, "--", f"{folder}/job.pbtxt", cwd=tmp_path).expect(0)
    compare_output(CASES / "sparse", tmp_path / folder / "out")


def test_a_json_job_runs_like_its_text(tmp_path, out):
    case = CASES / "gpt2"
    job = {
        "mesh": {"pp": 2},
        "model": {"path": str(case / "model")},
        "data": {"path": [str(case / "tokens.bin")], "batch_size": 8, "sequenceLength": 12},
        "optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-3, "weightDecay": 0.1, "clipNorm": 1},
        "steps": 4,
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    sortie("run", tmp_path / "job.json", "--out", out).expect(0)
    compare_output(case, out)


def test_progress_is_plain_lines_without_a_terminal(job):
    ended = sortie("run", job.path, "--pp", 2).expect(0, "loss")
    assert ended.stdout == ""
    assert not re.search("[\r\x1b]", ended.stderr)
    assert sortie("run", job.path, "--pp", 2, "--quiet").expect(0).stderr == ""


def test_progress_is_a_redrawn_bar_on_a_terminal(job):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    shown = b""
    with Process("run", job.path, "--pp", 2, stderr=terminal, env={"TERM": "xterm"}) as run:
        os.close(terminal)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while select.select([screen], [], [], DEADLINE_S)[0]:
                shown += os.read(screen, 4096)
        os.close(screen)
        run.end().expect(0)
    assert re.search(r"\r[^\n]*loss", shown.decode())
