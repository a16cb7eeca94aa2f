"""Published models, as they are downloaded, against transformers."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GenerationConfig

from reference import STEPS, FineTuning, greedy, load, loss_of, sortie_greedy, sortie_loss

# With an mp that the heads allow.
MODELS = {"distilbert/distilgpt2": 2, "HuggingFaceTB/SmolLM2-135M-Instruct": 3}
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
    "Name three primary colours, and say which of them the sky has.": "Red, yellow and blue. Blue.",
    "Add 2 and 3.": "5",
}
LENGTH = 24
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
        self.rows = {"input_ids": torch.tensor(self.ids[: 2 * STEPS * LENGTH]).view(-1, LENGTH)}
        self.prompts = [self.ids[:9], self.ids[40:56]]

    def mesh(self, axis: str) -> str:
        return "--pp 2" if axis == "pp" else f"--mp {self.mp}"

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
        return FineTuning(self.scratch, self.rows, lr=1e-4)


@pytest.fixture(scope="module", params=MODELS)
def published(request, tmp_path_factory) -> Published:
    try:
        folder = snapshot_download(request.param, allow_patterns=FILES)
    except Exception as error:  # the client's network errors have no common base
        pytest.skip(f"{request.param} could not be downloaded: {error}")
    return Published(Path(folder), MODELS[request.param], tmp_path_factory.mktemp("model"))


@on_both_meshes
@torch.no_grad()
def test_the_loss_on_text_is_that_of_transformers(published, axis, out):
    rows = {"input_ids": torch.tensor(published.ids[:128]).view(2, 64)}
    loss = sortie_loss(published.folder, rows, published.mesh(axis), out)
    assert loss == pytest.approx(loss_of(published.model, rows).item(), rel=1e-4)


@torch.no_grad()
def test_instruction_data_counts_only_the_answers(published, out):
    tokenizer = published.tokenizer
    shape = (len(QUESTIONS), 64)
    rows = {
        "input_ids": torch.full(shape, tokenizer.eos_token_id),
        "labels": torch.full(shape, -100),
        "attention_mask": torch.zeros(shape, dtype=torch.int64),
    }
    for row, (question, answer) in enumerate(QUESTIONS.items()):
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": question}]
            question = tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True
            )
        prompt = tokenizer(question).input_ids
        ids = torch.tensor([*prompt, *tokenizer(answer).input_ids, tokenizer.eos_token_id])
        rows["input_ids"][row, : len(ids)] = ids
        rows["labels"][row, len(prompt) : len(ids)] = ids[len(prompt) :]
        rows["attention_mask"][row, : len(ids)] = 1
    loss = sortie_loss(published.folder, rows, "--pp 2 --micro-batches 2", out)
    assert loss == pytest.approx(loss_of(published.model, rows).item(), rel=1e-4)


@on_both_meshes
def test_greedy_tokens_are_those_of_transformers(published, axis):
    assert [len(ids) for ids in published.continuations] == [32, 32]
    got = sortie_greedy(published.folder, published.prompts, 32, published.mesh(axis))
    assert got == published.continuations


@on_both_meshes
def test_fine_tuning_agrees_and_its_export_loads(published, axis, out):
    tuning = published.tuning
    tuning.run_sortie(published.mesh(axis), out)
    tuning.check_metrics(out, 1e-3)

    exported = load(out, "auto")
    assert exported.dtype == torch.float32
    assert tuning.error_of_update(exported) < 1e-2
    with torch.no_grad():
        wanted = loss_of(tuning.model, tuning.batch(0)).item()
        assert loss_of(exported, tuning.batch(0)).item() == pytest.approx(wanted, rel=1e-3)

    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer(TEXT).input_ids == published.ids
    assert tokenizer.chat_template == published.tokenizer.chat_template
    assert GenerationConfig.from_pretrained(out) == GenerationConfig.from_pretrained(tuning.folder)
