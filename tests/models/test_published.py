"""Published models, as they are downloaded, against transformers."""

import json
import os
import signal
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

import chat_templates
from check_cases import read_metrics
from harness import Process, sortie, wait_until
from reference import STEPS, FineTuning, greedy, load, loss_of, sortie_greedy, sortie_loss
from sortie import hf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With an mp that the heads allow.
MODELS = {SMOL: 3, "distilbert/distilgpt2": 2}
FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]
TEXT = """\
The river had been rising since Tuesday, and by the end of the week the ferry no longer ran. \
People from the far bank left their cars at the church and crossed by the railway bridge, two or \
three at a time, carrying bread and dry socks. Nobody could remember a wetter spring. The miller, \
who kept a notebook of such things, said that the water had stood higher in 1953, and showed \
anyone who doubted him a line scratched into the wall of his kitchen. On Sunday the rain stopped \
at last. The children were the first to go down and look, and they came back with a boot, a \
garden gate and the news that a swan was nesting in the bus shelter. It took the rest of the \
summer to dry the school, so lessons were held under the chestnut trees.
"""
QUESTIONS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "Add 2 and 3.": "5",
    "When does the ferry run?": "On Tuesdays only.",
    "Who keeps a notebook?": "The miller.",
    "Where is the swan?": "In the bus shelter.",
    "Is it raining?": "No.",
}
# Wider than any of the above.
HELD_OUT = {
    "Name three primary colours, and say which of them the sky has.": "Red, yellow and blue. Blue.",
    "Add 4 and 4.": "8",
    "Who went down first?": "The children.",
}
on_both_meshes = pytest.mark.parametrize("axis", ["pp", "mp"])


@dataclass
class Published:
    folder: Path  # of the hub's cache, so its files are links
    mp: int
    scratch: Path

    def __post_init__(self) -> None:
        self.model = load(self.folder)
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.ids = self.tokenizer(TEXT).input_ids
        self.template = self.tokenizer.chat_template or chat_templates.PLAIN
        self.prompts = [self.ids[:9], self.ids[40:56]]

    def mesh(self, axis: str) -> str:
        return "--pp 2" if axis == "pp" else f"--mp {self.mp}"

    def chat_file(self, name: str, answers: dict[str, str]) -> Path:
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in answers.items())
        chats = ([{"role": role, "content": text} for role, text in chat] for chat in turns)
        lines = self.scratch / f"{name}.jsonl"
        lines.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        return hf.chat_data(self.folder, lines, lines.with_suffix(".rows"), template=self.template)

    @cached_property
    def continuations(self) -> list[list[int]]:
        return greedy(self.model, self.prompts, 32)

    @cached_property
    def tuning(self) -> FineTuning:
        """Without dropout, whose random numbers are each program's own."""
        for file in self.folder.iterdir():
            if file.name != "config.json":
                (self.scratch / file.name).symlink_to(file)
        config = json.loads((self.folder / "config.json").read_text())
        config |= {key: 0.0 for key in config if key.endswith("_pdrop")}
        (self.scratch / "config.json").write_text(json.dumps(config))
        return FineTuning(self.scratch, load_file(self.chat_file("train", QUESTIONS)), lr=1e-4)


@pytest.fixture(scope="module", params=MODELS)
def published(request, tmp_path_factory) -> Published:
    folder = snapshot_download(request.param, allow_patterns=FILES)
    return Published(Path(folder), MODELS[request.param], tmp_path_factory.mktemp("model"))


@on_both_meshes
@torch.no_grad()
def test_the_loss_on_text_is_that_of_transformers(published, axis, out):
    rows = {"input_ids": torch.tensor(published.ids[:128]).view(2, 64)}
    loss = sortie_loss(published.folder, rows, published.mesh(axis), out)
    assert loss == pytest.approx(loss_of(published.model, rows).item(), rel=1e-4)


@on_both_meshes
def test_greedy_tokens_are_those_of_transformers(published, axis):
    assert [len(ids) for ids in published.continuations] == [32, 32]
    got = sortie_greedy(published.folder, published.prompts, 32, published.mesh(axis))
    assert got == published.continuations


def check_tuned(published, out):
    tuning = published.tuning
    tuning.check_metrics(out, 1e-3)
    exported = load(out, "auto")
    assert exported.dtype == torch.float32
    assert tuning.error_of_update(exported) < 1e-2
    with torch.no_grad():
        wanted = loss_of(tuning.model, tuning.batch(0)).item()
        assert loss_of(exported, tuning.batch(0)).item() == pytest.approx(wanted, rel=1e-3)

    assert AutoTokenizer.from_pretrained(out)(TEXT).input_ids == published.ids
    assert GenerationConfig.from_pretrained(out) == GenerationConfig.from_pretrained(tuning.folder)


def test_fine_tuning_over_mp_agrees_and_its_export_loads(published, out):
    published.tuning.run_sortie(published.mesh("mp"), out)
    check_tuned(published, out)


@pytest.mark.parametrize("published", [SMOL], indirect=True)
def test_tuning_on_chats_with_validation_survives_a_kill_and_agrees(published, out):
    tuning = published.tuning
    train, held_out = published.chat_file("train", QUESTIONS), published.chat_file("held", HELD_OUT)
    rows = load_file(held_out)
    assert rows["input_ids"].shape[1] > tuning.rows["input_ids"].shape[1]
    job = out.with_name("job.pbtxt")
    job.write_text(
        f'model {{ path: "{tuning.folder}" }} {tuning.optimizer()} '
        f'data {{ path: "{train}" batch_size: {tuning.batch_size} }} '
        f'validation {{ path: "{held_out}" }} checkpoint {{ every: {STEPS - 1} keep: 1 }}'
    )
    command = ("run", job, "--out", out, "--pp", 2, "--micro-batches", 2)
    checkpoint = out / f"checkpoints/step-{STEPS - 1:08}"
    with Process(*command) as process:
        wait_until(lambda: checkpoint.exists() or not process.living(), "there is a checkpoint")
        os.kill(process.pid, signal.SIGKILL)
        process.end().expect(-signal.SIGKILL)
    assert not (out / "model.safetensors").exists()
    sortie(*command, "--resume").expect(0)

    check_tuned(published, out)
    with torch.no_grad():
        wanted = loss_of(tuning.model, rows).item()
    assert read_metrics(out)[-1]["validation_loss"] == pytest.approx(wanted, rel=1e-3)

    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == published.template
    question = [{"role": "user", "content": "When does the ferry run?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.decode(greedy(tuning.model, [prompt], 8)[0], skip_special_tokens=True)
    got = hf.generate(out, question[0]["content"], chat=True, max_new_tokens=8, pp=2)
    assert got == answer
