"""Weights on standard output."""

import contextlib
import os
import pty
import select
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pytest

from harness import DEADLINE_S, FAULTY_SORTIE, FOREVER, Process, case_job, sortie, wait_until
from hosts import cluster_in

MLP = case_job("mlp")


def streamed(path: Path, *args: object, mentions: tuple[str, ...] = (), **options) -> bytes:
    with path.open("wb") as file:
        sortie(*args, stdout=file, **options).expect(0, *mentions)
    return path.read_bytes()


def model_in(out: Path) -> bytes:
    return (out / "model.safetensors").read_bytes()


@contextlib.contextmanager
def piped(start, *args: object) -> Iterator[tuple[Process, BinaryIO]]:
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, start(*args, stdout=writing) as process:
        os.close(writing)
        yield process, reader


def await_first_bytes(reader: BinaryIO) -> None:
    assert select.select([reader], [], [], DEADLINE_S)[0]


@pytest.fixture
def large(job):
    """Its last stage holds more weights than all buffers on their way do."""
    job.replace('loss: "loss"', 'loss: "loss" param { name: "big" shape: [999999, 3] }')
    lookup = 'op { type: "embedding" inputs: ["id", "big"] outputs: "unused" }'
    return job.replace('name: "head"', f'name: "head" {lookup}').append("mesh { pp: 2 }")


def test_run_carrier_and_export_write_the_model_file(tmp_path, out):
    file = tmp_path / "streamed"
    flags = ("--pp", 2, "--mp", 2, "--checkpoint-every", 1)
    assert streamed(file, "run", MLP, *flags, "--out", out, "--stdout") == model_in(out)
    assert streamed(file, "export", out, "--out", "-", cwd=tmp_path) == model_in(out)
    alone = ("carrier", MLP, "--pp", 1, "--save-dtype", "f16")
    sortie(*alone, "--out", tmp_path / "alone").expect(0)
    assert streamed(file, *alone, "--out", "-", cwd=tmp_path) == model_in(tmp_path / "alone")
    assert not (tmp_path / "-").exists()


def test_what_operators_print_goes_to_standard_error(job, tmp_path, out):
    job.replace('loss: "loss"', 'loss: "loss" task { op { type: "print_rows" inputs: "logits" } }')
    flags = ("--pp", 2, "--micro-batches", 1, "--quiet", "--out", out, "--stdout")
    options = {"binary": FAULTY_SORTIE, "mentions": ("8\n8\n8\n",)}
    assert streamed(tmp_path / "streamed", "run", job.path, *flags, **options) == model_in(out)


def test_an_output_that_cannot_take_weights_is_refused_before_the_run(out):
    keyboard, terminal = pty.openpty()
    reading, writing = os.pipe()
    os.close(reading)
    for command in (("run", MLP), ("carrier", MLP, "--pp", 1), ("export", out)):
        sortie(*command, "--stdout", stdout=terminal).expect(2, "terminal")
    run = ("run", MLP, "--stdout", "--out", out)
    sortie(*run, stdout=writing).expect(2, "reader has gone")
    sortie(*run, preexec_fn=lambda: os.close(1)).expect(2, "not open")
    mixed = sortie(*run, stderr=subprocess.STDOUT).expect(2)
    assert "2>&1" in mixed.stdout
    sortie("run", case_job("forward"), "--stdout").expect(2, "no optimizer")
    assert not out.exists()
    for descriptor in (keyboard, terminal, writing):
        os.close(descriptor)


@pytest.mark.parametrize("command", [("run", "--max-restarts", 1), ("carrier", "--pp", 1)])
def test_a_full_disk_keeps_the_folder(command, out):
    with open("/dev/full", "wb") as full:
        ended = sortie(*command, MLP, "--stdout", "--out", out, stdout=full)
    assert "restart" not in ended.expect(1, "No space left", f"They are in {out}").stderr
    assert model_in(out)


def test_the_folder_does_not_wait_for_a_slow_reader(large, out):
    with piped(Process, "run", large.path, "--stdout", "--out", out) as (run, reader):
        await_first_bytes(reader)
        model = model_in(out)
        assert reader.read() == model
        run.end().expect(0)


def test_a_reader_that_leaves_halfway_fails_the_run(large, out):
    with piped(Process, "run", large.path, "--stdout", "--out", out) as (run, reader):
        start = reader.read(1000)
        reader.close()
        run.end().expect(1, "reader of standard output has gone", f"They are in {out}")
    assert model_in(out).startswith(start)


def test_a_reader_that_leaves_early_stops_a_job_that_has_no_folder():
    with piped(Process, "run", MLP, "--out", "-", *FOREVER) as (run, reader):
        wait_until(lambda: "\nstep " in run.stderr, "a step has ended")
        reader.close()
        run.end().expect(1, "reader of standard output has gone")


def test_a_stuck_reader_does_not_hold_up_an_interrupt(large):
    with piped(Process, "run", large.path, "--out", "-") as (run, reader):
        await_first_bytes(reader)
        os.kill(run.pid, signal.SIGHUP)
        run.end().expect(1, "stopped by SIGHUP")


def test_a_job_restarts_only_until_its_stream_begins(large, out):
    flags = ("--stdout", "--out", out, "--max-restarts", 5)
    with piped(Process, "run", large.path, *flags) as (run, reader):
        wait_until(lambda: 1 in run.ranks(), "the ranks have started")
        os.kill(run.ranks()[1], signal.SIGKILL)
        await_first_bytes(reader)
        os.kill(run.ranks()[1], signal.SIGKILL)
        wait_until(lambda: not run.ranks(), "the ranks have ended")
        received = reader.read()
        run.end().expect(1, "restart 1 of 5", "no restart", "rank 1")
    assert 0 < len(received) < len(model_in(out))
    assert model_in(out).startswith(received)


def test_the_weights_come_back_from_other_hosts(large, tmp_path):
    with cluster_in(tmp_path) as cluster:
        out = cluster.private / "out"
        with piped(cluster.run, large.path, "--stdout", "--out", out) as (run, reader):
            await_first_bytes(reader)
            model = model_in(out)
            assert reader.read() == model
            run.end().expect(0)
