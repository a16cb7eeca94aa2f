"""Stopping, stalls, reports and restarts."""

import contextlib
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from check_cases import read_metrics
from harness import (
    BUILD,
    FAULTY_SORTIE,
    FOREVER,
    ROOT,
    Process,
    case_job,
    sortie,
    wait_until,
)

MLP = case_job("mlp")
STREAM = ROOT / "examples/stream/job.pbtxt"
SEED = int(os.environ.get("SORTIE_SEED", 0))
INSIDE = 'is in step 2, inside operator "fail_in_step_two" of task "middle"'


def send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


def model_of(out: Path) -> bytes:
    return (out / "model.safetensors").read_bytes()


def assert_resumes_to_the_same_bits(out: Path, *flags: object) -> None:
    flags = (*flags, "--steps", len(read_metrics(out)) + 2)
    sortie("run", MLP, *flags, "--out", out, "--resume").expect(0, "Trained for 2 steps")
    sortie("run", MLP, *flags, "--out", out.with_name("whole")).expect(0)
    assert model_of(out) == model_of(out.with_name("whole"))


STOPS = {
    "Ctrl-C": lambda run: os.killpg(run.pid, signal.SIGINT),
    "SIGTERM to the launcher": lambda run: os.kill(run.pid, signal.SIGTERM),
    "SIGUSR1 to all": lambda run: os.killpg(run.pid, signal.SIGUSR1),
    "SIGTERM to one rank": lambda run: os.kill(run.ranks()[2], signal.SIGTERM),
}


@pytest.mark.parametrize("how", STOPS)
def test_a_signal_finishes_the_step_and_saves(how, out):
    with Process("run", MLP, "--pp", 3, *FOREVER, "--out", out, "--max-restarts", 1) as run:
        run.wait_for_first_step(out)
        STOPS[how](run)
        ended = run.end().expect(75)
    assert ended.stderr.count(f"stopped after step {len(read_metrics(out))}") == 1
    assert_resumes_to_the_same_bits(out, "--pp", 3)


@pytest.mark.parametrize("command", [("run", "--pp", 2), ("carrier",)])
def test_ctrl_c_saves_although_it_ends_the_reader_of_the_log(command, out):
    reader, writer = os.pipe()
    with Process(command[0], MLP, *command[1:], *FOREVER, "--out", out, stderr=writer) as run:
        os.close(writer)
        run.wait_for_first_step(out)
        os.killpg(run.pid, signal.SIGSTOP)  # so that it cannot write its last line too early
        os.killpg(run.pid, signal.SIGINT)
        os.close(reader)
        os.killpg(run.pid, signal.SIGCONT)
        run.end().expect(75)
    assert_resumes_to_the_same_bits(out, *command[1:])


SPIKY_STREAM = """
program {
  param { name: "w" shape: [2, 2] init { normal: 1 } }
  task { name: "feed" type: SOURCE
         op { type: "spike_once" outputs: "x" attr { name: "value" s: "%s" } } }
  task { name: "square" op { type: "mul" inputs: ["x", "x"] outputs: "squared" } }
  task { name: "head" op { type: "linear" inputs: ["squared", "w"] outputs: "y" }
                      op { type: "mean" inputs: "y" outputs: "loss" } }
  loss: "loss"
}
data { batch_size: 6 } optimizer { name: "sgd" lr: 0.1 } steps: 3
"""


@pytest.mark.parametrize("mesh", [(), ("--pp", 2, "--mp", 2)])
@pytest.mark.parametrize(("value", "task"), [("nan", "feed"), ("1e30", "square")])
def test_a_stream_names_its_first_non_finite_task_and_takes_no_more_rows(value, task, mesh, job):
    job.path.write_text(SPIKY_STREAM % value)
    ended = sortie("run", job.path, "--micro-batches", 3, *mesh, binary=FAULTY_SORTIE)
    ended.expect(1, "step 2 has loss", f'in task "{task}"')
    assert ended.stdout.count("emitted") == 6


def test_one_signal_to_carriers_of_another_launcher_counts_once(port, out):
    flags = ["--pp", 2, *FOREVER, "--master", f"127.0.0.1:{port}", "--out", out]
    with (
        Process("carrier", MLP, *flags, "--rank", 0) as first,
        Process("carrier", MLP, *flags, "--rank", 1) as second,
    ):
        first.wait_for_first_step(out)
        os.kill(second.pid, signal.SIGSTOP)  # so that neither ends before both have the signal
        for pid, signum in [(first.pid, "SIGINT"), (second.pid, "SIGINT"), (second.pid, "SIGCONT")]:
            os.kill(pid, signal.Signals[signum])
        first.end().expect(75, "stopped after step")
        second.end().expect(75, "stopped after step")
    assert_resumes_to_the_same_bits(out, "--pp", 2)


def test_a_job_with_nothing_to_save_stops_too():
    with Process("run", MLP, "--pp", 2, *FOREVER) as run:
        wait_until(lambda: "\nstep " in run.stderr, "a step has ended")
        os.kill(run.pid, signal.SIGTERM)
        run.end().expect(75, "stopped after step")


def catches(pid: int, signum: int) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(caught, 16) >> (signum - 1) & 1 == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_carrier_that_waits_for_the_others_can_be_stopped(rank, port, out):
    flags = ["--pp", 2, "--rank", rank, "--master", f"127.0.0.1:{port}", "--out", out]
    with Process("carrier", MLP, *flags) as carrier:
        wait_until(lambda: catches(carrier.pid, signal.SIGQUIT), "it handles signals")
        os.kill(carrier.pid, signal.SIGTERM)
        carrier.end().expect(75, "stopped before the first step")
    assert not out.exists()


def test_a_hangup_stops_all_ranks_at_once_and_blames_none(out):
    with Process("run", MLP, "--pp", 3, *FOREVER, "--out", out) as run:
        run.wait_for_first_step(out)
        os.kill(run.pid, signal.SIGHUP)
        ended = run.end().expect(1)
    assert re.findall("sortie: .*", ended.stderr) == ["sortie: stopped by SIGHUP."]


def test_an_idle_source_is_no_stall_and_does_not_hold_up_a_stop():
    stream = {"binary": BUILD / "examples/stream", "stdin": subprocess.PIPE}
    with Process("run", STREAM, "--stall-timeout", 1, **stream) as run:
        wait_until(lambda: "Computing on" in run.stderr, "it has started")
        time.sleep(2)
        os.kill(run.pid, signal.SIGQUIT)
        wait_until(lambda: "\n  rank 2 " in run.stderr, "it has reported")
        os.kill(run.pid, signal.SIGTERM)
        run.end().expect(75, '"read_numbers"', "awaiting input", "has had no input")


@pytest.fixture
def stuck(job):
    return job.replace('"tanh"', '"fail_in_step_two" attr { name: "how" s: "hang" }')


@contextlib.contextmanager
def once_stuck(*args: object):
    with Process(*args, binary=FAULTY_SORTIE) as process:
        wait_until(lambda: "hanging" in process.stderr, "it hangs")
        yield process


@pytest.mark.parametrize("command", ["run", "carrier"])
def test_a_lone_rank_that_is_stuck_in_an_operator_ends_and_names_it(command, stuck):
    ended = sortie(command, stuck.path, "--stall-timeout", 1, binary=FAULTY_SORTIE).expect(1)
    assert f"no rank has made progress for 1 s: rank 0 {INSIDE}" in ended.last_line


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_stall_shows_who_waits_for_whom(transport, stuck):
    flags = ["--pp", 3, "--stall-timeout", 2, "--transport", transport]
    ended = sortie("run", stuck.path, *flags, binary=FAULTY_SORTIE).expect(1)
    assert f"rank 1 {INSIDE}" in ended.last_line
    for rank in (0, 2):
        (line,) = re.findall(f"^  rank {rank} .*", ended.stderr, re.MULTILINE)
        assert re.search(r"waits for .*micro-batch \d+ from \d+ \(\w+ on rank 1\)", line)


def test_a_long_operator_is_not_mistaken_for_a_frozen_rank(job):
    job.replace('"tanh"', '"fail_in_step_two" attr { name: "how" s: "dawdle" }')
    flags = ["--pp", 3, "--heartbeat-timeout", 2, "--micro-batches", 1, "--steps", 2]
    sortie("run", job.path, *flags, binary=FAULTY_SORTIE).expect(0)


def test_sigquit_reports_and_the_job_goes_on(out):
    with Process("run", MLP, "--pp", 2, *FOREVER, "--out", out) as run:
        run.wait_for_first_step(out)
        os.killpg(run.pid, signal.SIGQUIT)
        wait_until(lambda: "\n  rank 1 is " in run.stderr, "it has reported")
        size = (out / "metrics.jsonl").stat().st_size
        wait_until(lambda: (out / "metrics.jsonl").stat().st_size > size + 1000, "steps go on")


@pytest.mark.parametrize("command", ["run", "carrier"])
def test_a_second_ctrl_c_stops_at_once(command, stuck):
    with once_stuck(command, stuck.path) as process:
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGQUIT)
        wait_until(lambda: INSIDE in process.stderr, "it has reported, and so lives on")
        time.sleep(0.2)  # closer together, two count as one
        os.killpg(process.pid, signal.SIGINT)
        assert process.end().expect(1).last_line == "sortie: stopped by SIGINT."


def test_every_survivor_names_a_killed_rank_once_even_from_inside_an_operator(stuck, port):
    flags = [stuck.path, "--pp", 3, "--master", f"127.0.0.1:{port}"]
    with (
        Process("carrier", *flags, "--rank", 0, binary=FAULTY_SORTIE) as first,
        Process("carrier", *flags, "--rank", 2, binary=FAULTY_SORTIE) as victim,
        once_stuck("carrier", *flags, "--rank", 1) as inside,
    ):
        os.kill(victim.pid, signal.SIGKILL)
        for survivor in (first, inside):
            assert survivor.end().expect(1).stderr.count("sortie: rank 2 died") == 1


def test_a_kill_during_the_final_write_leaves_no_temporary_file(job, out):
    job.replace("shape: [7, 3]", "shape: [4000000, 3]")
    with Process("run", job.path, "--steps", 1, "--out", out) as run:
        run.wait_for_first_step(out)
        descriptors = Path(f"/proc/{run.ranks()[0]}/fd")

        def is_writing() -> bool:
            with contextlib.suppress(FileNotFoundError):
                return any(
                    link.stat().st_size > 1 << 20 and out in link.readlink().parents
                    for link in descriptors.iterdir()
                )
            return False

        wait_until(lambda: is_writing() or not run.living(), "it writes the model")
        os.killpg(run.pid, signal.SIGKILL)
        run.end()
    assert list(out.rglob("*.partial")) == []
    sortie("run", job.path, "--steps", 1, "--out", out, "--resume").expect(0)
    assert [path.name for path in out.glob(".*")] == [".sortie-record.json"]


def test_restarts_are_capped_and_bad_input_gets_none(job, out):
    job.replace('"tanh"', '"fail_in_step_two" attr { name: "how" s: "throw" }')
    flags = ["--pp", 2, "--max-restarts", 2, "--checkpoint-every", 1, "--out", out]
    ended = sortie("run", job.path, *flags, binary=FAULTY_SORTIE).expect(1)
    assert re.findall(r"restart (\d) of 2", ended.stderr) == ["1", "2"]
    assert re.search("giving up after 2 restarts: .*the operator gave up", ended.last_line)
    assert [step["step"] for step in read_metrics(out)] == [1]
    sortie("run", MLP, "--max-restarts", -1).expect(2, "--max-restarts")


def test_a_restart_does_not_resume_the_run_that_is_being_overwritten(out):
    sortie("run", MLP, "--seed", 1, "--steps", 50, "--checkpoint-every", 25, "--out", out).expect(0)
    flags = ["--pp", 2, "--steps", 200]
    with Process("run", MLP, *flags, "--max-restarts", 1, "--out", out, "--overwrite") as run:
        wait_until(run.ranks, "a rank exists")
        send(next(iter(run.ranks().values())), signal.SIGKILL)
        run.end().expect(0, "restart 1 of 1", "Trained for 200 steps")


def test_a_first_checkpoint_that_only_some_hosts_published_restarts_from_the_beginning(out):
    flags = ["--pp", 2, *FOREVER, "--checkpoint-every", 10**6, "--max-restarts", 1, "--out", out]
    other = out.with_name("other")
    sortie("run", MLP, "--pp", 2, "--checkpoint-every", 9, "--out", other).expect(0)
    (partial,) = other.glob("checkpoints/step-*")
    (partial / "rank-00000.safetensors").unlink()
    with Process("run", MLP, *flags) as run:
        run.wait_for_first_step(out)
        partial.rename(out / "checkpoints" / partial.name)
        send(run.ranks()[1], signal.SIGKILL)
        wait_until(lambda: run.stderr.count("Training for") == 2 or not run.living(), "it restarts")
        os.kill(run.pid, signal.SIGTERM)
        run.end().expect(75, "restart 1 of 1, from the beginning")


def test_fifty_kills_at_random_moments_change_no_bit(job, out, tmp_path):
    print(f"SORTIE_SEED={SEED}")
    draw = random.Random(SEED)
    job.replace('"sgd"', '"adamw"').replace("batch_size: 8", "batch_size: 7 shuffle: true")
    job.replace('"tanh"', '"dropout" attr { name: "p" f: 0.2 }')
    mesh = ["--pp", 2, "--sharding", 2]
    flags = [*FOREVER, "--checkpoint-every", 1, "--max-restarts", 50, "--out", out]
    with Process("run", job.path, *mesh, *flags) as run:

        def since_restart(number: int) -> str:
            assert run.living(), run.stderr
            return run.stderr.partition(f"restart {number} of")[2] if number else run.stderr

        # A save is under way at nearly all times. One kill in five comes while the ranks start.
        for kills in range(50):
            if draw.random() < 0.2:
                wait_until(lambda: len(run.ranks()) == 4, "all ranks exist")
            else:
                wait_until(lambda n=kills: "Computing on" in since_restart(n), "it has started")
            time.sleep(draw.uniform(0, 0.05))
            os.kill(run.ranks()[draw.randrange(4)], signal.SIGKILL)
            wait_until(lambda n=kills: since_restart(n + 1), "it has restarted")
        wait_until(lambda: "\nstep " in since_restart(50), "it goes on")
        os.kill(run.pid, signal.SIGTERM)
        assert "damaged" not in run.end().expect(75).stderr
    flags = [*mesh, "--steps", len(read_metrics(out)) + 1]
    sortie("run", job.path, *flags, "--out", out, "--resume").expect(0, "Trained for 1 step")
    sortie("run", job.path, *flags, "--out", tmp_path / "whole").expect(0)
    assert model_of(out) == model_of(tmp_path / "whole")
    losses = [[(s["step"], s["loss"]) for s in read_metrics(f)] for f in (out, tmp_path / "whole")]
    assert losses[0] == losses[1]
