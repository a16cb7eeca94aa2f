"""The remote updater through the command: its settings, its servers' processes, and checkpoints."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

from check_cases import compare_output, read_metrics
from harness import CASES, FOREVER, ROOT, Process, case_job, sortie, wait_until
from tensor_files import read_tensors

REMOTE = ("--updater", "remote")


@pytest.fixture
def sparse(job):
    job.replace("shape: [7, 3]", "shape: [7, 3] sparse: true")
    return job.replace('name: "sgd"', 'name: "adagrad" eps: 0.001 average { decay: 0.5 }')


def result_of(out):
    steps = [(line["step"], line["loss"], line["grad_norm"]) for line in read_metrics(out)]
    return steps, (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sparse", "--dp 3 --servers 2"),
        ("sparse", "--dp 2 --transport tcp --trace"),
        ("mlp", "--dp 2 --servers 1 --transport tcp"),
        ("tied", "--dp 2 --pp 2"),
        ("forward", "--dp 2 --servers 2"),
    ],
)
def test_a_case_matches_its_reference(name, flags, out):
    sortie("run", case_job(name), "--out", out, *REMOTE, *flags.split()).expect(0)
    compare_output(CASES / name, out)


@pytest.mark.parametrize("flags", ["--dp 2", "--pp 2 --mp 2 --servers 1"])
def test_trainers_may_be_on_gpus(flags, emulated, out):
    command = ("run", case_job("sparse"), "--out", out, "--device", "cuda", *REMOTE)
    sortie(*command, *flags.split(), "--checkpoint-every", 2, binary=emulated).expect(0)
    compare_output(CASES / "sparse", out)


def test_a_flag_beats_the_variable_which_beats_the_job(job, tmp_path):
    def saved(*flags, variable):
        out = tmp_path / "out"
        command = ("run", job.path, "--out", out, "--overwrite", "--dp", 2, *flags)
        ended = sortie(*command, env={"SORTIE_UPDATER": variable}).expect(0)
        text = (out / "job.pbtxt").read_text()
        assert ("server" in ended.stderr) == ("servers: 1" in text)
        return re.findall(r"updater: .*|servers: .*", text)

    assert saved(variable="remote") == ['updater: "remote"']
    assert saved("--updater", "local", variable="remote") == ['updater: "local"']
    job.append('updater: "remote" servers: 1')
    assert saved(variable="") == ['updater: "remote"', "servers: 1"]
    assert saved(variable="local") == ['updater: "local"']
    assert saved(*REMOTE, variable="local") == ['updater: "remote"', "servers: 1"]
    verified = sortie("verify", job.path, *REMOTE, env={"SORTIE_UPDATER": "local"}).expect(0)
    assert "matches one rank" in verified.stdout


@pytest.mark.parametrize(
    ("flags", "variable", "message"),
    [
        ("--updater remot", "", '--updater: unknown updater "remot". Did you mean "remote"?'),
        ("", "server", 'SORTIE_UPDATER: unknown updater "server"'),
        ("--servers 2", "", "--servers: servers is 2, but the updater is local"),
        ("--staleness 1", "local", "--staleness: staleness is 1, but the updater is local"),
        ("--servers -1", "remote", "--servers: servers is -1, but must be from 0 to"),
        ("--staleness 1000", "remote", "--staleness: staleness is 1000, but must be from 0 to"),
    ],
)
def test_a_bad_setting_is_named(flags, variable, message, job):
    sortie("run", job.path, *flags.split(), env={"SORTIE_UPDATER": variable}).expect(2, message)


def test_the_graph_and_the_trace_show_tables_and_prefetching(sparse):
    flags = (sparse.path, *REMOTE, "--servers", 2)
    text = sortie("graph", *flags, "--staleness", 2).expect(0).stdout
    assert '  table 1 on rank 2\n    "weight", elements 8 to 14\n    "table", rows 4 to 6' in text
    assert re.search(r"edge each table -> \d+ \(optimize on stage 0\) buffer=3 delay=3", text)
    assert "table1 -> g0n" in sortie("graph", *flags, "--format", "dot").expect(0).stdout
    plan = json.loads(sortie("graph", *flags, "--format", "json").expect(0).stdout)
    assert [table["rank"] for table in plan["tables"]["tables"]] == [1, 2]

    trace = sortie("run", *flags, "--v", 3).expect(0, "rank 2 = server 1").stderr
    assert "step 1] interceptor table 1 sends rank 0 rows ahead for step 2" in trace
    assert "step 3] interceptor table 0 updates" in trace
    assert "answers a query" not in trace


def test_memory_is_checked_for_servers_and_a_trainer_needs_none_for_the_table(sparse):
    def check(*flags):
        return sortie("check", sparse.path, *REMOTE, *flags)

    sparse.replace("shape: [7, 3]", "shape: [1000, 3]")
    small = re.search(r"  stage 0: .*\n  a server", check("--servers", 1).expect(0).stdout)[0]
    sparse.replace("shape: [1000, 3]", "shape: [100000000, 3]")
    assert small in check("--servers", 4, "--memory", "1G").expect(0).stdout
    check("--servers", 2, "--memory", "1G").expect(2, "a server needs 1.7 GiB", "more --servers")
    check("--dp", 2, "--memory", "1G").expect(2, "a rank of stage 0 needs 1.7 GiB")


def test_a_launcher_starts_the_servers_after_the_mesh(port, out):
    def rank(number):
        env = {"RANK": number, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        flags = ("--out", out, *REMOTE, "--servers", 1)
        return Process("carrier", case_job("sparse"), *flags, env=env)

    with rank(2) as server, rank(1) as second, rank(0) as first:
        first.end().expect(0, "(dp 2, pp 1, mp 1) and 1 server")
        second.end().expect(0)
        server.end().expect(0)
    compare_output(CASES / "sparse", out)


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("sparse", ["remote --servers 2", "remote --dp 3", "local --dp 2", "remote --servers 1"]),
        ("tied", ["local --sharding 2", "remote --mp 2 --servers 2", "remote --pp 2", "local"]),
    ],
)
def test_a_run_resumes_with_another_server_count_or_updater(name, stages, out):
    for step, flags in enumerate(stages, 1):
        steps = ("--steps", step) if step < len(stages) else ()
        command = ("run", case_job(name), "--out", out, "--resume", "--checkpoint-every", 1)
        ended = sortie(*command, *steps, "--updater", *flags.split()).expect(0)
        assert step == 1 or f"Resuming after step {step - 1}" in ended.stderr
    compare_output(CASES / name, out)


def test_servers_resume_a_checkpoint_of_format_1(out):
    fixture = ROOT / "tests/checkpoints/version-1"
    shutil.copytree(fixture / "out", out)
    flags = ("--out", out, "--resume", "--steps", 6, *REMOTE, "--servers", 2)
    sortie("run", fixture / "job.pbtxt", *flags).expect(0, "Resuming after step 3")
    got = read_tensors(out / "model.safetensors")
    for name, wanted in read_tensors(fixture / "after-6-steps.safetensors").items():
        np.testing.assert_allclose(got[name], wanted, rtol=1e-4, atol=2e-5)


def test_a_killed_server_is_named_and_takes_the_job_with_it(sparse, out):
    with Process("run", sparse.path, "--out", out, *FOREVER, *REMOTE, "--servers", 2) as run:
        run.wait_for_first_step(out)
        os.kill(run.ranks()[2], signal.SIGKILL)
        assert "rank 2" in run.end().expect(1).last_line


def test_a_job_restarts_without_loss_after_a_kill_and_a_stop(sparse, out):
    mesh = (*REMOTE, "--dp", 2, "--servers", 2)
    flags = ("--out", out, *mesh, "--checkpoint-every", 20, "--max-restarts", 1)

    def newest_saved():
        return max((path.name for path in out.glob("checkpoints/step-????????")), default="")

    with Process("run", sparse.path, *flags, *FOREVER) as run:
        wait_until(newest_saved, "a checkpoint is saved")
        os.kill(run.ranks()[3], signal.SIGKILL)
        wait_until(lambda: "Resuming after step" in run.stderr, "the job has restarted")
        resumed = newest_saved()
        wait_until(lambda: newest_saved() > resumed, "it has saved again")
        os.kill(run.pid, signal.SIGTERM)
        run.end().expect(75, "rank 3", "restart 1 of 1", "which is saved")
    steps = ("--steps", len(read_metrics(out)) + 2)
    sortie("run", sparse.path, *flags, *steps, "--resume").expect(0)
    # Saving rounds the averages of rows that have fallen behind, so those may differ by a bit.
    whole = out.with_name("undisturbed")
    sortie("run", sparse.path, "--out", whole, *mesh, *steps).expect(0)
    assert result_of(out)[0] == result_of(whole)[0]
    got = read_tensors(out / "model.safetensors")
    for name, wanted in read_tensors(whole / "model.safetensors").items():
        np.testing.assert_allclose(got[name], wanted, rtol=1e-6)


def test_a_report_says_what_a_frozen_job_waits_for(sparse, out):
    flags = ("--out", out, *FOREVER, *REMOTE, "--servers", 1, "--heartbeat-timeout", 100)
    with Process("run", sparse.path, *flags) as run:
        run.wait_for_first_step(out)
        os.kill(run.ranks()[1], signal.SIGSTOP)
        wanted = re.compile(r"rank 0 is in step \d+, where .* from table 0 on rank 1")

        def is_reported():
            reports = run.stderr.count("what each rank is doing")
            os.kill(run.pid, signal.SIGQUIT)
            wait_until(lambda: run.stderr.count("what each rank is doing") > reports, "it reports")
            return wanted.search(run.stderr)

        wait_until(is_reported, "rank 0 waits for the server")
