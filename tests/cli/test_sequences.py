"""The LSTM classifier and its delimited text, as a user meets them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from check_cases import read_metrics
from harness import ROOT, SORTIE, sortie

EXAMPLE = ROOT / "examples/lstm_classifier"


@pytest.fixture
def job(tmp_path):
    rows = "".join(f"{row % 3},{','.join(map(str, range(row, 2 * row)))}\n" for row in range(9))
    for name in ("train.csv", "validation.csv"):
        (tmp_path / name).write_text(rows)
    return Path(shutil.copy(EXAMPLE / "job.pbtxt", tmp_path))


def test_a_bad_row_is_named_by_its_line(job, out):
    (job.parent / "validation.csv").write_text("label,ids\n1,2,3\n\n1,two,3\n")
    sortie("run", job, "--out", out).expect(2, "line 4 of", "validation.csv", '"two"')
    assert not out.exists()


def test_an_id_beyond_the_table_is_named_by_its_line(job, out):
    (job.parent / "train.csv").write_text("label,ids\n1,2,3\n\n1,30000,3\n")
    sortie("run", job, "--dp", 2, "--out", out).expect(1, "line 4 of", "id 30000")


def test_a_shuffled_run_over_two_files_resumes_to_the_same_bits(job, tmp_path):
    text = job.read_text().replace("batch_size: 256", 'path: "validation.csv" batch_size: 4')
    job.write_text(text + "checkpoint { every: 3 }")
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    sortie("run", job, "--steps", 7, "--out", whole).expect(0)
    sortie("run", job, "--steps", 3, "--out", parts).expect(0)
    sortie("run", job, "--steps", 7, "--out", parts, "--resume").expect(0)
    assert read_metrics(parts)[-1]["loss"] == read_metrics(whole)[-1]["loss"]
    assert (parts / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_the_example_tells_prose_from_code(tmp_path):
    files = [ROOT / "docs/job-format.md", ROOT / "graph/passes/read_program.cc"]
    flags = ["--sortie", SORTIE, "--out", tmp_path, "--epochs", 8]
    ended = sortie(EXAMPLE / "train.py", *files, *flags, binary=Path(sys.executable)).expect(0)
    accuracy, guessing = map(float, re.findall(r"([\d.]+)%", ended.stdout))
    assert accuracy > guessing + 15
