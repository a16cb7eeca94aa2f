"""Several data files, as a run brings them together."""

import numpy as np
import pytest

from check_cases import read_metrics
from harness import CASES, sortie
from tensor_files import write_tensors


def losses(folder, name, text):
    (folder / f"{name}.pbtxt").write_text(text)
    sortie("run", folder / f"{name}.pbtxt", "--out", folder / name).expect(0)
    return [(step["loss"], step.get("validation_loss")) for step in read_metrics(folder / name)]


@pytest.mark.parametrize("held_width", [5, 15])
def test_files_of_different_widths_train_as_if_they_had_been_padded(held_width, tmp_path):
    random = np.random.default_rng(0)
    for name, width in (("a", 12), ("b", 9), ("held", held_width)):
        ids = random.integers(97, size=(4, width))
        write_tensors(tmp_path / f"{name}.safetensors", {"input_ids": ids})
        padding = ((0, 0), (0, 20 - width))
        padded = {
            "input_ids": np.pad(ids, padding, constant_values=96),
            "labels": np.pad(ids, padding, constant_values=-100),
        }
        write_tensors(tmp_path / f"{name}-padded.safetensors", padded)
    job = f"""model {{ path: "{CASES}/gpt2/model" }} optimizer {{ name: "sgd" lr: 0.1 }}
        data {{ path: ["a.safetensors", "b.safetensors"] batch_size: 3 }}
        validation {{ path: "held.safetensors" every: 1 }}"""
    expected = losses(tmp_path, "padded", job.replace(".safetensors", "-padded.safetensors"))
    np.testing.assert_allclose(losses(tmp_path, "ragged", job), expected, rtol=1e-5)


def test_a_validation_file_gives_an_input_the_columns_that_training_did(tmp_path):
    (tmp_path / "train.csv").write_text("y,age,height\n1,2,30\n0,5,60\n")
    (tmp_path / "held.csv").write_text("height,age,y\n30,2,1\n60,5,0\n")
    job = """program {
          input { name: "x" shape: [-1, 2] } input { name: "y" shape: [-1, 1] }
          param { name: "w" shape: [1, 2] }
          task {
            op { type: "linear" inputs: ["x", "w"] outputs: "guess" }
            op { type: "mse" inputs: ["guess", "y"] outputs: "loss" }
          }
          loss: "loss"
        }
        data { path: "train.csv" batch_size: 2 } validation { path: "held.csv" }
        optimizer { name: "sgd" lr: 0.0001 }"""
    same = losses(tmp_path, "same", job.replace("held.csv", "train.csv"))
    assert losses(tmp_path, "reordered", job) == same


def test_a_run_resumes_with_a_wider_validation_file(tmp_path, out):
    random = np.random.default_rng(0)
    for name, width in (("train", 9), ("held", 15)):
        ids = random.integers(97, size=(4, width))
        write_tensors(tmp_path / f"{name}.safetensors", {"input_ids": ids})
    text = f"""model {{ path: "{CASES}/gpt2/model" }} optimizer {{ name: "sgd" lr: 0.1 }}
        data {{ path: "train.safetensors" batch_size: 1 }}"""
    expected = [loss for loss, _ in losses(tmp_path, "job", text)]
    job = tmp_path / "job.pbtxt"
    sortie("run", job, "--out", out, "--steps", 2, "--checkpoint-every", 1).expect(0)
    job.write_text(text + 'validation { path: "held.safetensors" }')
    sortie("run", job, "--out", out, "--resume").expect(0)
    np.testing.assert_allclose([step["loss"] for step in read_metrics(out)], expected, rtol=1e-5)


@pytest.mark.parametrize("text", ['x\n1\n""\n2\n', '""\n1\n2\n'])
def test_a_missing_value_in_a_lone_column_is_not_skipped(text, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    (tmp_path / "job.pbtxt").write_text("""program {
          input { name: "x" shape: [-1, 1] }
          task { op { type: "relu" inputs: "x" outputs: "y" } }
          fetch: "y"
        }
        data { path: "rows.csv" batch_size: 2 }""")
    line = text.splitlines().index('""') + 1
    sortie("check", tmp_path / "job.pbtxt").expect(2, f"line {line} of")


@pytest.mark.parametrize(("shape", "cause"), [((90, 1), "ravel"), ((1, 2000), "validation file")])
def test_rows_that_a_model_cannot_score_are_refused(shape, cause, tmp_path):
    np.save(tmp_path / "train.npy", np.ones((2, 8), int))
    np.save(tmp_path / "held.npy", np.ones(shape, int))
    (tmp_path / "job.pbtxt").write_text(f"""model {{ path: "{CASES}/gpt2/model" }}
        data {{ path: "train.npy" batch_size: 1 }} validation {{ path: "held.npy" }}
        optimizer {{ name: "sgd" lr: 0.1 }}""")
    sortie("check", tmp_path / "job.pbtxt").expect(2, cause)
