"""The tokenizer, the chat template and the generation settings that go with a trained model."""

import json
import shutil

import numpy as np
import pytest

from harness import CASES, sortie
from tensor_files import write_tensors


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(CASES / "llama/model", tmp_path / "model")


def write_job(model, *notes: dict):
    """It trains on a file for each note."""
    paths = [f"rows{number}.safetensors" for number in range(len(notes))]
    for path, note in zip(paths, notes, strict=True):
        rows = {"input_ids": np.arange(8).reshape(2, 4)}
        write_tensors(model.parent / path, rows, {"sortie.chat": json.dumps(note)})
    job = model.parent / "job.pbtxt"
    job.write_text(
        f'model {{ path: "model" }} data {{ path: {paths} batch_size: 2 }} '
        'optimizer { name: "sgd" lr: 0.1 } steps: 2 checkpoint { every: 1 }'
    )
    return job


def note(template: str = "new", *end_tokens: int) -> dict:
    return {"templates": {"default": template}, "end_tokens": end_tokens}


def test_the_files_of_every_kind_of_tokenizer_are_saved_and_exported(model, tmp_path, out):
    names = ["tekken.json", "tokenizer.model.v3", "sentencepiece.bpe.model", "qwen.tiktoken"]
    names += ["tokenizer.4.0.0.json", "tokenization_own.py", "bpe.codes", "vocab.txt"]
    for name in [*names, "notes.txt"]:
        (model / name).write_text(name)
    sortie("run", write_job(model, note()), "--out", out).expect(0)
    sortie("export", out, "--out", tmp_path / "export").expect(0)
    for folder in (out, tmp_path / "export"):
        assert [(folder / name).read_text() for name in names] == names
        assert not (folder / "notes.txt").exists()


@pytest.mark.parametrize("in_place", [False, True])
def test_the_datas_template_and_end_tokens_replace_the_models(model, tmp_path, out, in_place):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"eos_token_id": 2, "top_k": 7}))
    (model / "generation_config.json").unlink(missing_ok=True)
    (model / "tokenizer_config.json").write_text('{"chat_template": "old", "eos_token": "</s>"}')
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("old")
    job = write_job(model, note("new", 9), note("new", 2, 5))
    out = model if in_place else out
    sortie("run", job, "--out", out, "--overwrite").expect(0)
    sortie("export", out, "--out", tmp_path / "export").expect(0)
    for folder in (out, tmp_path / "export"):
        assert {path.name: path.read_text() for path in folder.rglob("*.jinja")} == {
            "chat_template.jinja": "new"
        }
        assert json.loads((folder / "tokenizer_config.json").read_text()) == {"eos_token": "</s>"}
        settings = json.loads((folder / "generation_config.json").read_text())
        assert (settings["eos_token_id"], settings["top_k"]) == ([2, 5, 9], 7)
        assert "hidden_size" not in settings


@pytest.mark.parametrize(
    ("notes", "cause"),
    [
        ([note("one"), note("another")], "another chat template than"),
        ([{"templates": {"../../escape": ""}, "end_tokens": []}], "damaged"),
        ([{"templates": 1}], "damaged"),
    ],
)
def test_data_without_one_sound_template_is_refused(model, notes, cause):
    sortie("check", write_job(model, *notes)).expect(2, cause, ".safetensors")
