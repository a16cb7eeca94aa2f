"""No flag, kill, move or full disk costs a finished model, and a run keeps its work by default."""

import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from check_cases import read_metrics
from harness import FOREVER, SORTIE, Process, case_job, sortie, wait_until
from tensor_files import read_tensors, write_tensors
from test_checkpoints import MESH, contents, kept, on_hosts, result_of, steps_done, train
from test_model_folders import INDEX, NORM, SHARDED, WHOLE, Llama, model_files

RECORD = ".sortie-record.json"
AT_EVERY_STEP = ("--checkpoint-minutes", 1e-9)


@pytest.fixture
def llama(tmp_path: Path) -> Llama:
    return Llama(tmp_path / "llama")


def loaded(folder: Path) -> dict[str, bytes]:
    """The weights that a loader would find."""
    assert (folder / "config.json").exists()
    if (folder / WHOLE).exists():
        return {name: values.tobytes() for name, values in read_tensors(folder / WHOLE).items()}
    homes = json.loads((folder / INDEX).read_text())["weight_map"]
    files = {home: read_tensors(folder / home) for home in set(homes.values())}
    return {name: files[home][name].tobytes() for name, home in homes.items()}


def stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("of_release_0_1", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_resuming_a_finished_run_changes_nothing(in_place, of_release_0_1, llama, out):
    folder = llama.model if in_place else out
    line = ("--steps", 3, "--overwrite", "--resume", *SHARDED)
    llama.train(folder, *line).expect(0)
    if of_release_0_1:
        (folder / RECORD).unlink()
    before = stamps(folder)
    llama.train(folder, *line, "--pp", 2).expect(0, "already finished")
    llama.train(folder, *line, "--seed", 1).expect(2, "another job", "seed")
    llama.train(folder, *line, "--steps", 4).expect(2, "no checkpoint to go on from")
    llama.train(folder, *line, "--steps", 2).expect(2, "ends at step 2")
    llama.score(folder, "--resume").expect(2, "another job")
    assert stamps(folder) == before


def test_a_finished_run_is_known_by_its_data_weights_and_way_of_saving(llama, out):
    llama.train(out, "--checkpoint-every", 1).expect(0)
    before = contents(out)
    llama.train(out, "--resume", "--save-dtype", "bf16").expect(2, "save_dtype")
    llama.store({NORM: np.zeros(16, "f4")})
    llama.train(out, "--resume").expect(2, "first weights")
    llama.set(rms_norm_eps=0.5)
    llama.train(out, "--resume").expect(2, "config.json")
    assert contents(out) == before


@pytest.mark.parametrize("finished", [False, True])
def test_another_model_does_not_go_on_from_a_checkpoint(finished, llama, out, tmp_path):
    llama.train(out, "--checkpoint-every", 1).expect(0)
    if not finished:
        (out / WHOLE).unlink()
    before, more = contents(out), ("--resume", "--steps", 2)
    other, same = Llama(tmp_path / "other"), Llama(tmp_path / "same")
    other.store({NORM: np.zeros(16, "f4")})
    other.train(out, *more).expect(2, "another job", "first weights")
    llama.set(rms_norm_eps=0.5)
    llama.train(out, *more).expect(2, 'config.json has another "rms_norm_eps"')
    assert contents(out) == before
    same.set(transformers_version="9", torch_dtype="bfloat16")
    assert "config.json" not in same.train(out, *more).expect(0, "after step 1").stderr


def test_a_manifest_too_large_for_the_memory_is_refused_and_stays(job, out):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))

    if sortie("--version", preexec_fn=cap).status != 0:
        pytest.skip("a sanitizer needs more address space")
    train(job.path, out, 2, "--checkpoint-every", 1).expect(0)
    os.truncate(out / "checkpoints/step-00000002/manifest.json", 2**30)
    train(job.path, out, 3, "--resume", preexec_fn=cap).expect(2, "manifest.json", "too large")
    assert kept(out) == ["step-00000001", "step-00000002"]


def test_a_finished_run_on_other_data_is_another_job(job, out):
    train(job.path, out, 3).expect(0)
    data = read_tensors(job.data_path)
    write_tensors(job.data_path, data | {"x": -data["x"]})
    train(job.path, out, 3, "--resume").expect(2, "another job", "data")


def test_resuming_a_finished_run_still_fills_the_stream(job, out, tmp_path):
    job.replace("shape: [7, 3]", "shape: [200001, 3]")
    flags = ("--resume", "--save-dtype", "bf16", "--dp", 2)
    train(job.path, out, 1, *flags).expect(0)
    with (tmp_path / "stream").open("wb") as stream:
        train(job.path, out, 1, *flags, "--stdout", stdout=stream).expect(0, "already finished")
    assert (tmp_path / "stream").read_bytes() == (out / WHOLE).read_bytes()


def test_a_job_without_an_optimizer_does_not_resume_over_checkpoints(llama, out):
    llama.train(out, "--checkpoint-every", 1).expect(0)
    (out / WHOLE).unlink()
    before = contents(out)
    llama.score(out, "--resume").expect(2, "no optimizer")
    assert contents(out) == before


@pytest.mark.parametrize("base", ["whole", "sharded", "sharded, on a disk without links"])
def test_a_kill_at_any_step_of_a_save_in_place_leaves_a_whole_model(base, llama):
    links = ("-e", "inject=?link:error=EPERM") if "links" in base else ()
    shards = ("--save-shard-bytes", 40000)
    if "sharded" in base:
        llama.train(llama.model, "--overwrite", *shards).expect(0)
        for name in ("job.pbtxt", "metrics.jsonl", RECORD):
            (llama.model / name).unlink()
    copy = shutil.copytree(llama.model, llama.model.with_name("base"))
    line = ("carrier", llama.job, "--steps", 1, "--out", llama.model, "--overwrite", "--resume")
    line = (*line, *shards)
    sortie(*line).expect(0)
    old, new, files = loaded(copy), loaded(llama.model), model_files(llama.model)
    assert old != new
    seen = []
    for call in ("/^rename", "/^unlink"):
        for nth in range(1, 100):
            shutil.rmtree(llama.model)
            shutil.copytree(copy, llama.model)
            kill = ("-o", os.devnull, *links, "-e", f"inject={call}:signal=KILL:when={nth}")
            if sortie(*kill, SORTIE, *line, binary="strace").status != -signal.SIGKILL:
                break
            seen.append([old, new].index(loaded(llama.model)))
            sortie(*line).expect(0)
            assert model_files(llama.model) == files
    assert set(seen) == {0, 1}


@pytest.mark.parametrize("loss", [Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_checkpoint_needs_no_base_weights(loss, llama, out, tmp_path):
    llama.train(tmp_path / "whole", "--steps", 2, "--pp", 2).expect(0)
    llama.train(out, "--checkpoint-every", 1, "--pp", 2).expect(0)
    loss(llama.weights)
    llama.train(out, "--resume").expect(0, "already finished")
    llama.train(out, "--resume", "--steps", 2, "--pp", 2).expect(0, "after step 1")
    assert result_of(out) == result_of(tmp_path / "whole")


def test_ranks_started_by_hand_resume_without_the_jobs_weights(job, out, tmp_path):
    train(job.path, tmp_path / "first", 1).expect(0)
    job.append(f'weights: "{tmp_path / "first" / WHOLE}"')
    train(job.path, out, 1, "--checkpoint-every", 1).expect(0)
    shutil.rmtree(tmp_path / "first")
    on_hosts(job.path, [out, out], "--dp", 2, "--resume").expect(0, "after step 1")
    train(job.path, tmp_path / "fresh", 1, "--resume").expect(2, "no such file")


def test_a_run_follows_its_folder_and_leaves_the_next_one_alone(job, out, tmp_path):
    moved = tmp_path / "moved"
    with Process("run", job.path, "--out", out, *MESH, *FOREVER, "--max-restarts", 1) as first:
        first.wait_for_first_step(out)
        out.rename(moved)
        train(job.path, out, 2, "--seed", 7).expect(0)
        second = contents(out)
        os.kill(first.ranks()[1], signal.SIGKILL)
        wait_until(lambda: first.stderr.count("step          1/") == 2, "it has restarted")
        moved = moved.rename(tmp_path / "moved again")
        os.kill(first.pid, signal.SIGTERM)
        first.end().expect(75)
    assert contents(out) == second
    train(job.path, moved, steps_done(moved) + 1, "--resume").expect(0, "Resuming")


def test_a_run_whose_folder_is_removed_ends_at_once(job, out):
    with Process("run", job.path, "--out", out, *FOREVER, "--max-restarts", 1) as running:
        running.wait_for_first_step(out)
        shutil.rmtree(out)
        running.end().expect(1, f"{out}: this folder has been removed")
    assert not list(out.parent.glob("out*"))


def test_the_lock_is_a_regular_files_and_export_respects_it(job, out, tmp_path):
    train(job.path, tmp_path / "source", 1, "--checkpoint-every", 1).expect(0)
    with Process("run", job.path, "--out", out, *FOREVER) as running:
        running.wait_for_first_step(out)
        with (out / ".sortie-lock").open("r+") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ended = sortie("export", tmp_path / "source", "--out", out, "--overwrite")
        ended.expect(2, "another run is writing")
        assert not (out / WHOLE).exists()


def test_overwriting_keeps_every_file_that_sortie_did_not_write(llama, out):
    theirs = [WHOLE, "metrics.jsonl", "report.html", "outputs.safetensors", "tokenizer.json"]
    theirs += ["model-00001-of-00002.safetensors", "checkpoints/step-00000007/state.pt"]
    for name in theirs:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(f"my {name}")
    shutil.copy(llama.config, out)
    llama.train(out, "--overwrite").expect(0, f"own {WHOLE} is kept as {out / WHOLE}.replaced-1")
    assert not (out / "tokenizer.json").exists()  # it belongs to the other model
    (out / "vocab.txt").write_text("my vocab.txt")
    llama.train(out, "--overwrite", *SHARDED).expect(0)
    assert (out / "vocab.txt").exists()
    (out / INDEX).write_text("my index")
    llama.score(out, "--overwrite").expect(0)
    left = set(contents(out).values())
    assert left >= {f"my {name}".encode() for name in [*theirs, "vocab.txt", "index"]}


def test_a_training_run_keeps_its_result_unless_told_not_to(job, tmp_path):
    def folders() -> list[Path]:
        return sorted((tmp_path / "out").glob("*"))

    sortie("run", job.path, "--no-save", cwd=tmp_path).expect(0, "Nothing will be saved")
    sortie("run", job.path, "--no-save", "--out", "a", cwd=tmp_path).expect(2, "--no-save")
    sortie("run", case_job("forward"), cwd=tmp_path).expect(0)
    sortie("verify", job.path, "--pp", 2, cwd=tmp_path).expect(0)
    assert not (tmp_path / "out").exists()
    said = [sortie(command, job.path, cwd=tmp_path).expect(0) for command in ("run", "carrier")]
    for ended, folder in zip(said, folders(), strict=True):
        assert f"the results go to out/{folder.name}." in ended.stderr
        assert read_tensors(folder / WHOLE).keys() == {"table", "weight"}


@pytest.mark.parametrize("mesh", [MESH, ("--dp", 2, "--updater", "remote", "--servers", 1)])
def test_time_brings_checkpoints_that_all_ranks_agree_on(mesh, job, out, tmp_path):
    train(job.path, out, 4, *mesh, *AT_EVERY_STEP, "--checkpoint-keep", 2).expect(0)
    assert kept(out) == ["step-00000002", "step-00000003"]
    train(job.path, out, 6, *mesh, "--resume").expect(0, "after step 3")
    train(job.path, tmp_path / "never", 6, *mesh, "--checkpoint-minutes", 0).expect(0)
    assert not (tmp_path / "never/checkpoints").exists()
    assert result_of(out) == result_of(tmp_path / "never")


def test_a_disk_that_is_too_small_is_found_before_the_first_step(llama, out):
    def on_disk(kilobytes: int, *flags):
        script = f'mount -t tmpfs -o size={kilobytes}k tmpfs "$0" && exec "$@"'
        words = (SORTIE, "run", llama.job, "--steps", 2, "--out", out, *flags)
        return sortie("-rm", "sh", "-c", script, out, *words, binary="unshare")

    out.mkdir()
    mount = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", out]
    if subprocess.run(mount, check=False).returncode != 0:
        pytest.skip("this user cannot mount a small disk")
    assert "step 1" not in on_disk(40).expect(2, "not enough space for the model").stderr
    on_disk(200, "--checkpoint-every", 1).expect(2, "the model and 2 checkpoints")
    on_disk(200).expect(0, "no space for two checkpoints")
    scoring = llama.job.read_text().partition("optimizer")[0]
    llama.job.write_text(scoring.replace("model {", 'model { fetch: "logits"'))
    assert "step 1" not in on_disk(40).expect(2, "not enough space for the outputs").stderr
    on_disk(4000).expect(0)


def test_a_low_limit_on_open_files_is_enough_or_is_found_before_the_first_step(llama, tmp_path):
    statuses = set()
    for limit in range(12, 32, 4):

        def lower(limit=limit):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

        flags = ("--save-shard-bytes", 1, "--checkpoint-every", 1, "--trace")
        ended = llama.train(tmp_path / str(limit), *flags, preexec_fn=lower)
        assert ("step 1/1" in ended.stderr) == (ended.status == 0), ended.stderr
        assert ended.status != 2 or "ulimit -n" in ended.stderr
        statuses.add(ended.status)
    assert statuses >= {0, 2}


def test_weights_that_are_not_finite_are_never_a_success(job, out, tmp_path):
    train(job.path, out, 1).expect(0)
    before = (out / WHOLE).read_bytes()
    job.replace("lr: 0.1", "lr: 1e300")
    train(job.path, out, 1, "--overwrite", "--checkpoint-every", 1).expect(1, "not finite")
    assert (out / WHOLE).read_bytes() == before
    assert not (out / "checkpoints/step-00000001").exists()
    train(job.path, "-", 1).expect(1, "not finite")


def test_a_frozen_weight_may_be_a_mask_but_not_infinite(job, out, tmp_path):
    job.replace('loss: "loss"', 'loss: "loss" param { name: "mask" shape: 2 init { constant: 0 } }')
    job.replace('name: "sgd"', 'group { match: "mask" frozen: true } name: "adamw"')
    job.append('weights: "mask.safetensors"')
    flags = ("--overwrite", "--checkpoint-every", 1)
    write_tensors(tmp_path / "mask.safetensors", {"mask": np.array([0, -np.inf], "f4")})
    train(job.path, out, 1, *flags).expect(0)
    write_tensors(tmp_path / "mask.safetensors", {"mask": np.array([0, np.inf], "f4")})
    train(job.path, out, 1, *flags).expect(1, 'element 1 of parameter "mask" is inf')
    for target in (tmp_path / "exported", "-"):
        sortie("export", out, "--out", target).expect(1, "not finite")
    assert not (tmp_path / "exported" / WHOLE).exists()


def test_a_value_beyond_f16_fails_the_run_and_is_kept_as_f32(llama, out, tmp_path):
    llama.store({NORM: np.full(16, 1e5, "f4")})
    narrow = ("--save-dtype", "f16")
    llama.train(out, *narrow, "--checkpoint-every", 1).expect(1, f'"{NORM}"', "as f32")
    assert read_tensors(out / WHOLE)[NORM].min() > 9e4
    llama.train(out, *narrow, "--resume", "--overwrite").expect(2, "save_dtype")
    llama.train("-", *narrow).expect(1, "beyond the range")
    sortie("export", out, "--out", tmp_path / "exported", *narrow).expect(1, "beyond the range")


@pytest.mark.parametrize("mesh", [(), ("--dp", 2, "--micro-batches", 2)])
def test_scoring_gives_the_loss_over_all_rows(mesh, tmp_path, out):
    (tmp_path / "rows.csv").write_text("1,0\n2,0\n1,0\n3,0\n5,0\n")
    (tmp_path / "score.pbtxt").write_text("""
        program { input { name: "x" shape: [-1] } input { name: "y" shape: [-1] }
                  task { name: "a" op { type: "mse" inputs: ["x", "y"] outputs: "l" } }
                  loss: "l" }
        data { path: "rows.csv" batch_size: 3 }""")
    ended = sortie("run", tmp_path / "score.pbtxt", "--out", out, *mesh).expect(0)
    assert "loss 8.0000" in ended.last_line
    assert [line.get("overall_loss") for line in read_metrics(out)] == [None, 8]


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ((), "link to nothing"),
        (("--hosts", "a,b"), "1 rank for 2 hosts"),
        (("--nic", "none0"), "none0"),
        (("--checkpoint-minutes", -1), "--checkpoint-minutes"),
    ],
)
def test_check_refuses_what_run_does(flags, mention, llama):
    if not flags:
        (llama.model / "tokenizer.json").symlink_to("gone")
    run = sortie("run", llama.job, *flags).expect(2, mention)
    sortie("check", llama.job, *flags).expect(2, run.last_line)
