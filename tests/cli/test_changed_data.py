"""Data that changes, during a run or before it resumes, is named, and no work is lost."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from harness import CASES, FOREVER, Process, wait_until
from test_checkpoints import (
    VERSION_1,
    contents,
    folder_of,
    kept,
    named,
    result_of,
    steps_done,
    train,
    undisturbed,
)

MIB = 1 << 20


def token_job(folder: Path, size: int, *others: str) -> tuple[Path, Path]:
    """Its tokens.bin has so many bytes, mostly as a hole."""
    folder.mkdir(exist_ok=True)
    job, tokens = folder / "job.pbtxt", folder / "tokens.bin"
    for name in (*others, tokens.name):
        (np.arange(5000) % 50).astype("u2").tofile(folder / name)
    os.truncate(tokens, size)
    job.write_text(f"""model {{ path: "{CASES / "gpt2/model"}" }}
        data {{ path: {json.dumps([*others, tokens.name])} format: "uint16"
                batch_size: 4 sequence_length: 12 }}
        optimizer {{ name: "adamw" lr: 0.01 }} checkpoint {{ every: 2 }}""")
    return job, tokens


def flip(path: Path, at: int):
    """Changes one bit, and hides that from a look at the file's time."""
    status = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("size", [100_000, 40 * MIB])
def test_any_one_byte_refuses_a_resume_and_a_copy_does_not(size, out, tmp_path):
    job, tokens = token_job(tmp_path, size, "first.bin")
    train(job, out, 2).expect(0)
    before = contents(out)
    for at in (1000, size // 3 * 2, size - 1):
        flip(tokens, at)
        train(job, out, 4, "--resume").expect(2, f"{tokens} has other contents")
        flip(tokens, at)
    assert contents(out) == before
    shutil.copyfile(tokens, tmp_path / "copy.bin")
    tokens.unlink()
    job.write_text(job.read_text().replace("tokens.bin", "copy.bin"))
    train(job, out, 4, "--resume").expect(0, "after step 2")
    assert result_of(out) == undisturbed(job, out, 4)


def test_a_huge_file_is_never_waited_for(out, tmp_path):
    job, tokens = token_job(tmp_path, 1 << 40)  # reading it would outlast the tests' deadline
    train(job, out, 2).expect(0)
    moved = tokens.rename(tmp_path / "moved.bin")
    job.write_text(job.read_text().replace(tokens.name, moved.name))
    train(job, out, 4, "--resume").expect(0, "after step 2")
    with moved.open("r+b") as file:
        file.write(b"\1")
    train(job, out, 6, "--resume").expect(2, str(moved), "another time of modification")


def test_a_validation_file_may_be_exchanged_but_not_edited(job, out):
    held_out = Path(shutil.copy(job.data_path, job.data_path.with_name("held.safetensors")))
    job.append('validation { path: "held.safetensors" }')
    train(job.path, out, 2, "--checkpoint-every", 2).expect(0)
    flip(held_out, held_out.stat().st_size - 8)
    train(job.path, out, 3, "--resume").expect(2, f"{held_out} has other contents")
    job.replace(held_out.name, held_out.rename(held_out.with_name("other.safetensors")).name)
    train(job.path, out, 3, "--resume").expect(0, "do not compare", "after step 2")


def test_a_checkpoint_of_release_0_1_still_notices_what_it_did(tmp_path):
    case = shutil.copytree(VERSION_1, tmp_path / "case")
    data = case / "data.safetensors"
    flip(data, data.stat().st_size - 8)
    train(case / "job.pbtxt", case / "out", 6, "--resume").expect(2, "other values", str(data))


def rewrite(path: Path):
    with path.open("r+b") as file:
        file.seek(2000)
        file.write(bytes(4000))


def append(path: Path):
    with path.open("ab") as file:
        file.write(bytes(24))


@pytest.mark.parametrize(
    ("change", "size", "flags"),
    [
        (rewrite, 10_000, "--dp 2 --pp 2"),
        (lambda path: flip(path, 30 * MIB), 40 * MIB, ""),
        (append, 10_000, "--updater remote --servers 1"),
        (lambda path: os.truncate(path, 0), 5 * MIB, "--pp 2"),
    ],
)
def test_a_run_whose_data_changes_saves_the_steps_before(change, size, flags, out, tmp_path):
    job, tokens = token_job(tmp_path, size)
    original = tokens.read_bytes()
    with Process("run", job, "--out", out, *flags.split(), *FOREVER) as running:
        wait_until(lambda: steps_done(out) > 4, "a checkpoint is saved")
        change(tokens)
        running.end().expect(1, f"{tokens}: the file changed", "which is saved")
    steps = steps_done(out)
    assert kept(out)[-1:] == named(steps)
    train(job, out, steps + 2, "--resume").expect(2, str(tokens))
    tokens.write_bytes(original)
    train(job, out, steps + 2, "--resume", *flags.split()).expect(0, f"after step {steps},")
    assert result_of(out) == undisturbed(job, out, steps + 2, *flags.split())


def test_one_of_many_files_is_watched_too(out, tmp_path):
    job, tokens = token_job(tmp_path, 10_000, *(f"{index}.bin" for index in range(40)))
    with Process("run", job, "--out", out, *FOREVER) as running:
        running.wait_for_first_step(out)
        rewrite(tokens)
        running.end().expect(1, f"{tokens}: the file changed")


def test_what_leaves_the_contents_alone_does_not_stop_a_run(job, out):
    with Process("run", job.path, "--out", out, *FOREVER) as running:
        running.wait_for_first_step(out)
        job.data_path.touch()
        job.data_path.chmod(0o400)
        job.data_path.rename(job.data_path.with_name("moved")).unlink()
        goal = steps_done(out) + 3
        wait_until(lambda: steps_done(out) >= goal or not running.living(), "more steps have ended")
        os.kill(running.pid, signal.SIGTERM)
        running.end().expect(75, "which is saved")
    assert folder_of(out, steps_done(out)).exists()


def test_hosts_whose_copies_differ_in_one_byte_are_refused(out, port, tmp_path):
    size = 130 * MIB
    hosts = [token_job(tmp_path / name, size) for name in "ab"]

    def start():
        flags = ("--master", f"127.0.0.1:{port}", "--dp", 2, "--steps", 1)
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(Process("carrier", job, "--rank", rank, "--out", out, *flags))
                for rank, (job, _) in enumerate(hosts)
            ]
            return [rank.end() for rank in ranks]

    flip(hosts[1][1], 100_000)  # in none of the blocks that the rendezvous samples
    first, second = start()
    first.expect(2, f"{hosts[0][1]}: rank 1 has a copy")
    assert second.status != 0
    flip(hosts[1][1], 100_000)
    assert [rank.status for rank in start()] == [0, 0]


def test_a_job_that_only_scores_fails_too(out, tmp_path):
    job, tokens = token_job(tmp_path, 1 << 32)
    job.write_text(job.read_text().partition("optimizer")[0])
    with Process("run", job, "--out", out) as running:
        running.wait_for_first_step(out)
        rewrite(tokens)
        running.end().expect(1, f"{tokens}: the file changed")
