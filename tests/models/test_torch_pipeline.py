"""sortie.torch against plain PyTorch, under each way to start a script."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from harness import ROOT, Ended, Process, sortie, wait_until

HERE = Path(__file__).parent
CASES, FAULTS = HERE / "torch_cases.py", HERE / "torch_faults.py"
RESUMED = HERE / "torch_resumed.py"
ENVIRONMENT = {"SORTIE_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}


def run(*args: object, **options) -> Ended:
    return sortie("run", *args, env=ENVIRONMENT, **options)


def python(*args: object) -> Ended:
    return sortie(*args, binary=Path(sys.executable), env=ENVIRONMENT)


def damage(path: Path):
    contents = path.read_bytes()
    path.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))


@pytest.mark.parametrize("ranks", [2, 4])
def test_cases_match_one_process_under_torchrun(ranks: int, tmp_path: Path):
    launch = ("--nproc-per-node", ranks, "--standalone", "--local-addr", "127.0.0.1")
    ended = python("-m", "torch.distributed.run", *launch, CASES, tmp_path)
    assert re.search(r"all [1-9]\d+ passed", ended.expect(0).stdout)


def test_a_plain_script_is_one_rank(tmp_path: Path):
    ended = python(CASES, tmp_path).expect(0)
    assert re.search(r"all [1-9]\d* passed", ended.stdout)
    assert ended.stderr == ""


def test_an_exception_shows_its_rank_its_layer_and_its_traceback():
    ended = run("--pp", 2, FAULTS, "raises").expect(1, 'raise ValueError("a bad row")')
    assert 'rank 1, in step 3, micro-batch 0, layer "1"' in ended.stderr
    assert ended.stderr.count("Traceback") == 1
    assert "rank 1 failed" in ended.last_line


def test_a_killed_rank_is_named():
    ended = run("--pp", 2, FAULTS, "dies").expect(1)
    assert "rank 1 failed first: it was killed by SIGKILL" in ended.last_line


def test_a_rank_that_is_stuck_in_a_layer_is_named():
    ended = run("--pp", 2, "--stall-timeout", 5, FAULTS, "sticks").expect(1)
    assert 'rank 1 is in step 3, inside operator "forward" of task "layer 1"' in ended.last_line


def test_a_pause_on_all_ranks_is_no_stall_but_one_that_holds_up_another_is():
    ended = run("--pp", 2, "--stall-timeout", 5, FAULTS, "dawdles", 6).expect(1)
    assert "rank 0 ended step 2" in ended.stdout
    assert "rank 1 is in the script's own code" in ended.last_line


def test_a_rank_that_leaves_early_does_not_hang_the_others():
    ended = run("--dp", 2, FAULTS, "leaves").expect(1)
    assert "rank 1 has ended its script" in ended.last_line
    assert "rank 0 calls step()" in ended.last_line


def test_a_script_that_is_stopped_and_killed_resumes_with_the_same_bits(tmp_path: Path):
    whole = run("--pp", 2, RESUMED, "never", cwd=tmp_path).expect(0).stdout
    assert not list(tmp_path.iterdir())

    variables = {"env": ENVIRONMENT, "cwd": tmp_path}
    with Process("run", "--pp", 2, RESUMED, "waits", **variables) as process:
        wait_until(lambda: "waiting" in process.stderr, "step 4 is done")
        os.killpg(process.pid, signal.SIGTERM)  # which its DataLoader's workers get too
        stopped = process.end().expect(75, "stopped after step 5, and saved a checkpoint")
    (out,) = (tmp_path / "out").iterdir()
    assert f"--out {out} --resume" in stopped.last_line

    flags = ("--pp", 2, "--out", out, "--resume", "--checkpoint-every", 2, RESUMED)
    run(*flags, "dies").expect(1, "resumed after step 5", "SIGKILL")
    part = out / "checkpoints/step-00000008/rank-00001.safetensors"
    damage(part)
    ended = run(*flags, "never").expect(0, str(part), "checksum", "resumed after step 6")
    assert ended.stdout == whole

    for part in out.glob("checkpoints/*/rank-00000.safetensors"):
        damage(part)
    run(*flags, "never").expect(2, "no checkpoint can be resumed")


def test_a_script_whose_result_is_lost_fails_without_a_launcher_too(tmp_path: Path):
    script = f"""
import torch, sortie.torch
layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
pipe = sortie.torch.Pipeline([layer], torch.nn.MSELoss(), torch.optim.SGD, out={str(tmp_path)!r})
pipe.step(x, x)
layer.bias.data.fill_(torch.nan)
"""
    python("-c", script).expect(1, "the result of step 1 could not be saved")


@pytest.mark.parametrize("example", ["llama", "resnet"])
def test_an_example_learns_with_the_launchers_flags(example: str, tmp_path: Path):
    flags = ("--pp", 2, "--schedule", "zb-h1", "--out", tmp_path)
    ended = run(*flags, ROOT / f"examples/torch/{example}.py", "--tiny", "--steps", 8).expect(0)
    losses = [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", ended.stdout)]
    assert len(losses) == 8
    assert losses[-1] < losses[0]
    assert "the whole model agrees" in ended.stdout
    assert "zb-h1" in (tmp_path / "timings.json").read_text()
    sortie("report", tmp_path).expect(0)
