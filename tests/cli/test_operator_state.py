"""Checkpoints hold the state of C++ operators, or say that they do not."""

import contextlib
import os
import signal

import pytest

from check_cases import read_metrics
from harness import FAULTY_SORTIE, FOREVER, Process, sortie
from test_checkpoints import (
    contents,
    flip_last_bit,
    folder_of,
    kept,
    named,
    result_of,
    steps_done,
)


def with_operator(job, name: str):
    """Two ops of that type in one task, whose states differ, as do those of their validation."""
    ops = [
        f'op {{ type: "{name}" inputs: "{a}" outputs: "{b}" attr {{ name: "pace" i: {pace} }} }}'
        for a, b, pace in ("ab1", "bc2")
    ]
    job.replace('outputs: "hidden" }', f'outputs: "a" }} {" ".join(ops)}')
    job.replace('["hidden", "weight"]', '["c", "weight"]')
    job.replace("batch_size: 8", "batch_size: 7")
    return job.append('validation { path: "data.safetensors" every: 1 }').path


def train(path, out, steps, *flags, **env):
    flags = ("--out", out, "--steps", steps, "--checkpoint-every", 2, "--resume", *flags)
    return sortie("run", path, *flags, binary=FAULTY_SORTIE, env=env)


def outcome(out):
    return result_of(out), [line["validation_loss"] for line in read_metrics(out)]


def undisturbed(path, out, steps, *flags):
    train(path, out.with_name("whole"), steps, *flags).expect(0)
    return outcome(out.with_name("whole"))


def test_a_stopped_run_resumes_with_each_ranks_state(job, out):
    path, mesh = with_operator(job, "hooked"), ("--dp", 2, "--mp", 2)
    with Process("run", path, "--out", out, *mesh, *FOREVER, binary=FAULTY_SORTIE) as running:
        running.wait_for_first_step(out)
        os.kill(running.pid, signal.SIGTERM)
        running.end().expect(75)
    steps = steps_done(out) + 2
    assert "warning" not in train(path, out, steps, *mesh).expect(0, "Resuming").stderr
    assert outcome(out) == undisturbed(path, out, steps, *mesh)


def test_state_follows_its_op_to_other_stages_and_mp_ranks_but_not_other_replicas(job, out):
    path = with_operator(job, "hooked")
    train(path, out, 2, "--micro-batches", 2).expect(0)
    before = contents(out)
    train(path, out, 4, "--dp", 2).expect(2, '"hooked" of task "middle"', "1 where now there are 2")
    assert contents(out) == before
    train(path, out, 4, "--micro-batches", 2, "--pp", 3, "--mp", 2).expect(0, "after step 2")
    assert outcome(out)[1] == pytest.approx(undisturbed(path, out, 4, "--micro-batches", 2)[1])


def test_hosts_without_a_shared_folder_keep_their_own_ranks_state(job, out, port, tmp_path):
    path = with_operator(job, "hooked")
    flags = ("--master", f"127.0.0.1:{port}", "--dp", 2, "--checkpoint-every", 2, "--resume")
    for steps in (2, 4):
        with contextlib.ExitStack() as stack:
            ranks = [
                Process("carrier", path, *flags, *own, "--steps", steps, binary=FAULTY_SORTIE)
                for own in (("--rank", 0, "--out", out), ("--rank", 1, "--out", tmp_path / "other"))
            ]
            for rank in list(map(stack.enter_context, ranks)):
                rank.end().expect(0)
    assert outcome(out) == undisturbed(path, out, 4, "--dp", 2)


def test_a_kernel_with_members_and_no_hooks_is_refused_with_what_to_add(job, out):
    path = with_operator(job, "fading")
    train(path, out, 2, "--pp", 3).expect(0, "cannot be resumed")
    train(path, out, 2).expect(0)  # no step is left
    before = contents(out)
    train(path, out, 4, "--pp", 3).expect(2, '"fading" of task "middle"', "save()", "stateless")
    train(path, out, 4, ADD_HOOKS=1).expect(2, "lacks the state", "sortie export")
    assert contents(out) == before


def test_marking_a_kernel_stateless_lets_its_run_resume_on_any_mesh(job, out):
    path = with_operator(job, "captures")
    train(path, out, 2).expect(0)
    train(path, out, 4).expect(2, "captures")
    train(path, out, 4, "--dp", 2, MARK_STATELESS=1).expect(0, "after step 2")


def test_a_source_without_hooks_resumes_only_if_it_is_marked_stateless(job, out):
    job.path.write_text("""
        program { param { name: "w" shape: [1, 2] init { normal: 1 } }
                  task { type: SOURCE op { type: "by_row" outputs: "x" } }
                  task { op { type: "linear" inputs: ["x", "w"] outputs: "y" }
                         op { type: "mean" inputs: "y" outputs: "loss" } }
                  loss: "loss" }
        data { batch_size: 3 } optimizer { name: "sgd" lr: 0.1 }""")
    train(job.path, out, 2).expect(0, "cannot be resumed")
    train(job.path, out, 4).expect(2, "first_row", "stateless")
    train(job.path, out, 4, MARK_STATELESS=1).expect(0, "after step 2")
    train(job.path, out.with_name("whole"), 4).expect(0)
    assert result_of(out) == result_of(out.with_name("whole"))


def test_a_failing_hook_or_damaged_state_loses_nothing(job, out):
    path = with_operator(job, "hooked")
    train(path, out, 4).expect(0)
    train(path, out, 6, FAIL_TO_LOAD=1).expect(2, "cannot load its state: the hook gave up")
    flip_last_bit(folder_of(out, 4) / "rank-00000.safetensors")
    ended = train(path, out, 6, FAIL_TO_SAVE=1)
    ended.expect(0, '"operator/middle/hooked', "after step 2", "is not saved", "the hook gave up")
    assert kept(out)[:1] == named(2)
    assert outcome(out) == undisturbed(path, out, 6)
