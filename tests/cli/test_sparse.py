"""Sparse tables and averages through the command: checkpoints, export, GPUs and the example."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from check_cases import read_metrics
from harness import CASES, ROOT, SORTIE, sortie
from tensor_files import read_tensors

LAZY = 'name: "sgd" lr: 0.5 weight_decay: 0.1 warmup_steps: 4'
AVERAGED = LAZY + " average { decay: 0.8 start: 2 }"


@pytest.fixture
def words(tmp_path):
    """Writes the sparse case with another optimizer."""
    folder = shutil.copytree(CASES / "sparse", tmp_path / "case")
    text = (folder / "job.pbtxt").read_text()

    def write(optimizer: str, sparse: bool = True) -> Path:
        path = folder / f"{len(list(folder.iterdir()))}.pbtxt"
        changed = re.sub(r"optimizer \{.*", f"optimizer {{ {optimizer} }}", text)
        path.write_text(changed if sparse else changed.replace("sparse: true", ""))
        return path

    return write


def train(job: Path, out: Path, steps: int, *flags, **options):
    return sortie("run", job, "--out", out, "--steps", steps, *flags, **options).expect(0)


def model(out: Path) -> bytes:
    return (out / "model.safetensors").read_bytes()


def assert_close(got: Path, wanted: Path):
    ours = read_tensors(got / "model.safetensors")
    for name, values in read_tensors(wanted / "model.safetensors").items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("optimizer", [AVERAGED, 'name: "lazy_adamw" lr: 0.01 average {}'])
def test_a_resumed_run_and_an_export_have_the_bits_of_an_undisturbed_run(
    optimizer, words, out, tmp_path
):
    job, flags = words(optimizer), ("--checkpoint-every", 3, "--sharding", 2)
    train(job, tmp_path / "whole", 8, *flags)
    train(job, out, 3, *flags)
    assert "warning" not in train(job, out, 8, "--resume", *flags).stderr
    assert model(out) == model(tmp_path / "whole")
    sortie("export", out, "--out", tmp_path / "exported").expect(0)
    assert model(tmp_path / "exported") == model(out)


@pytest.mark.parametrize("mesh", ["--dp 2", "--updater remote --servers 1"])
def test_checkpoints_by_the_clock_are_up_to_date_and_change_no_bit(mesh, words, out, tmp_path):
    job, flags = words(AVERAGED), (*mesh.split(), "--checkpoint-minutes")
    train(job, tmp_path / "never", 8, *flags, 0)
    train(job, out, 8, *flags, 1e-9)
    assert model(out) == model(tmp_path / "never")
    train(job, tmp_path / "seven", 7, *flags, 0)
    sortie("export", out / "checkpoints/step-00000007", "--out", tmp_path / "exported").expect(0)
    assert model(tmp_path / "exported") == model(tmp_path / "seven")
    train(job, out, 9, *flags, 0, "--resume")
    train(job, tmp_path / "nine", 9, *flags, 0)
    assert_close(out, tmp_path / "nine")


def test_a_checkpoint_does_not_depend_on_sparse_or_on_the_mesh(words, out, tmp_path):
    sparse, dense = words(AVERAGED), words(AVERAGED, sparse=False)
    flags = ("--checkpoint-every", 100, "--resume")
    train(sparse, out, 3, *flags, "--dp", 2)
    train(dense, out, 5, *flags, "--sharding", 2)
    train(sparse, out, 8, *flags, "--pp", 2)
    train(dense, tmp_path / "dense", 8)
    assert_close(out, tmp_path / "dense")


def test_an_average_may_begin_at_a_resume(words, out, tmp_path):
    flags = ("--checkpoint-every", 100, "--resume")
    train(words(LAZY), out, 3, *flags)
    early = shutil.copytree(out, tmp_path / "early")
    job = words(LAZY + " average { start: 4 }")
    assert "warning" not in train(job, out, 6, *flags).stderr
    train(job, tmp_path / "whole", 6)
    assert_close(out, tmp_path / "whole")

    # The checkpoint's weights then count for step 3, which is just what they are.
    job = words(LAZY + " average { start: 3 }")
    train(job, early, 6, *flags).expect(0, "has no average", "start to 4")
    train(job, tmp_path / "from-3", 6)
    assert_close(early, tmp_path / "from-3")


def test_gpus_train_save_and_resume_a_table_in_host_memory(emulated, words, out, tmp_path):
    job, flags = words(AVERAGED), ("--checkpoint-every", 2, "--resume", "--device", "cuda")
    train(job, out, 3, *flags, "--sharding", 2, binary=emulated)
    train(job, out, 6, *flags, "--dp", 2, "--pp", 2, "--schedule", "zb-h1", binary=emulated)
    train(words(AVERAGED, sparse=False), tmp_path / "dense", 6)
    assert_close(out, tmp_path / "dense")


def test_check_and_run_warn_once_of_a_dense_update(words, out):
    job = words('name: "adamw"')
    for ended in (sortie("check", job), train(job, out, 1, "--dp", 2, "--quiet")):
        assert ended.stderr.count('warning: the sparse parameter "table" is updated densely') == 1


def word2vec(*args):
    script = ROOT / "examples/word2vec/word2vec.py"
    return sortie(script, "--sortie", SORTIE, *args, binary=sys.executable)


def test_word2vec_finds_the_words_that_share_their_company(tmp_path, out):
    random = np.random.default_rng(0)
    topics = [[first + last for last in "abcdefgh"] for first in "àbcdef"]
    lines = [" ".join(random.choice(topics[random.integers(6)], 60)) for _ in range(200)]
    text = tmp_path / "it's a text.txt"
    text.write_text("\r\n".join(lines).upper(), encoding="utf-8-sig")
    ended = word2vec(text, "--pairs", 30_000, "--near", "Àa,fh,zebra", "--out", out).expect(0)
    found = dict(line.split(": ") for line in ended.stdout.splitlines())
    assert {word[0] for word in found["àa"].split(", ")} == {"à"}
    assert {word[0] for word in found["fh"].split(", ")} == {"f"}
    assert "not in the vocabulary" in found["zebra"]
    first, *_, last = read_metrics(out / "result")
    assert last["loss"] < first["loss"]


def test_word2vec_refuses_a_file_that_it_cannot_learn_from(tmp_path, out):
    (tmp_path / "short.txt").write_text("a few words")
    word2vec(tmp_path / "short.txt", "--out", out).expect(2, "short.txt", "3 words")
    (tmp_path / "short.txt").write_text("a few words", encoding="utf-16")
    word2vec(tmp_path / "short.txt", "--out", out).expect(2, "short.txt", "Save it as UTF-8")
    word2vec(tmp_path / "absent.txt", "--out", out).expect(2, "absent.txt")
    assert not out.exists()
