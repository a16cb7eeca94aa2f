"""The parts of scripts/demo that neither install nor build."""

import shutil

from check_cases import read_metrics
from harness import ROOT, sortie


def test_the_demo_refuses_a_file_that_it_cannot_learn_from(tmp_path):
    (tmp_path / "it's short.md").write_text("a few words")
    for name, cause in [("absent", "not exist"), (".", "folder"), ("it's short.md", "11 bytes")]:
        sortie(name, binary=ROOT / "scripts/demo", cwd=tmp_path).expect(2, cause)


def test_the_demos_job_trains_and_scores_its_held_out_text(tmp_path, out):
    folder = shutil.copytree(ROOT / "examples/demo", tmp_path / "demo")
    text = (ROOT / "proto/job.proto").read_bytes()
    (folder / "train.txt").write_bytes(text[:-256])
    (folder / "validation.txt").write_bytes(text[-256:])
    sortie("run", folder / "job.pbtxt", "--steps", 4, "--out", out).expect(0)
    first, *_, last = read_metrics(out)
    assert last["loss"] < first["loss"]
    assert last["validation_loss"] < first["loss"]
    sample = sortie("generate", out, "--prompt=message ", "--temperature", 0.6, "--pp", 2)
    assert "warning" not in sample.expect(0, "Generated 32 tokens").stderr
