"""Tiny random models with each setting and each way of storing them, against transformers."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from reference import STEPS, FineTuning, greedy, load, sortie_greedy

VOCABULARY = 53
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
SIZES = {
    "llama": {
        "hidden_size": 48,
        "intermediate_size": 37,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
    },
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 2, "n_positions": 32}
    | {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
}
# With heads of 8, this leaves one frequency alone, blends one and scales two.
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
TIED = {"tie_word_embeddings": True}


@dataclass
class Variant:
    settings: dict = field(default_factory=dict)  # go into config.json as they are
    model_type: str = "llama"
    mesh: str = "--pp 2 --mp 2"
    dtype: torch.dtype = torch.float32
    shard_size: str = "1GB"
    renamed: tuple[str, str] | None = None  # in the names of the stored tensors

    def save(self, folder: Path) -> Path:
        written = COMMON | SIZES[self.model_type] | self.settings
        torch.manual_seed(0)
        # The config changes the dictionaries that it is given.
        config = AutoConfig.for_model(self.model_type, **json.loads(json.dumps(written)))
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # biases of 0 and gains of 1 would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.to(self.dtype).save_pretrained(folder, max_shard_size=self.shard_size)
        (folder / "config.json").write_text(json.dumps({"model_type": self.model_type} | written))
        if self.renamed:
            file = folder / "model.safetensors"
            tensors = {name.replace(*self.renamed): t for name, t in load_file(file).items()}
            save_file(tensors, file, {"format": "pt"})
        return folder


VARIANTS = {
    "untied": Variant(),
    "tied": Variant(TIED),
    "tied, stored as the head": Variant(TIED, renamed=("model.embed_tokens", "lm_head")),
    "tied, without a prefix": Variant(TIED, renamed=("model.", "")),
    "Llama 3": Variant({"rope_parameters": LLAMA_3 | {"rope_theta": 100.0}}),
    "Llama 3, old spelling": Variant({"rope_scaling": LLAMA_3, "rope_theta": 100.0}),
    "linear scaling": Variant({"rope_scaling": {"type": "linear", "factor": 2.5}}),
    "no scaling": Variant({"rope_scaling": None, "rope_theta": 50, "rms_norm_eps": 0.01}),
    "attention bias": Variant({"attention_bias": True}),
    "MLP bias": Variant({"mlp_bias": True}),
    "head size": Variant({"head_dim": 20}),
    "ungrouped heads": Variant({"num_key_value_heads": None}, mesh="--mp 3"),
    "one key-value head": Variant({"num_key_value_heads": 1}, mesh="--dp 2 --pp 3"),
    "padding token": Variant({"pad_token_id": 40}),
    "tied padding token": Variant(TIED | {"pad_token_id": 40}),
    "BF16 shards": Variant(dtype=torch.bfloat16, shard_size="10KB"),
    "F16": Variant(dtype=torch.float16),
    "GPT-2, untied": Variant({"tie_word_embeddings": False, "n_inner": 37}, "gpt2"),
    "GPT-2, F16 shards": Variant({}, "gpt2", dtype=torch.float16, shard_size="10KB"),
}


def tuning_of(variant: Variant, tmp_path: Path) -> FineTuning:
    folder = variant.save(tmp_path / "model")
    ids = torch.randint(VOCABULARY, (4 * STEPS, 20))
    assert (ids == 40).any()
    return FineTuning(folder, {"input_ids": ids}, lr=1e-2, eps=1e-3)


@pytest.mark.parametrize("name", VARIANTS)
def test_training_agrees_and_its_export_loads(name, tmp_path, out):
    tuning = tuning_of(VARIANTS[name], tmp_path)
    tuning.run_sortie(VARIANTS[name].mesh, out)
    tuning.check_metrics(out, 1e-4)
    assert tuning.error_of_update(load(out)) < 1e-3


@pytest.mark.parametrize("name", VARIANTS)
def test_greedy_tokens_agree(name, tmp_path):
    folder = VARIANTS[name].save(tmp_path)
    prompts = [[7, 52, 0, 11, 30], [3]]
    wanted = greedy(load(folder), prompts, 16)
    assert sortie_greedy(folder, prompts, 16, VARIANTS[name].mesh) == wanted


@pytest.mark.parametrize(("name", "penalty"), [("untied", 1.3), ("GPT-2, untied", 0.8)])
def test_an_old_configs_repetition_penalty_is_that_of_transformers(name, penalty, tmp_path):
    folder = VARIANTS[name].save(tmp_path)
    prompts = [[7, 52, 0, 7, 30], [3]]
    plain = greedy(load(folder), prompts, 16)
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"repetition_penalty": penalty}))
    wanted = greedy(load(folder), prompts, 16)
    assert wanted != plain
    assert sortie_greedy(folder, prompts, 16, "--pp 2 --mp 2 --chunk-tokens 2") == wanted


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_a_narrow_export_in_shards_is_the_wide_one_rounded(name, dtype, tmp_path, out):
    tuning = tuning_of(VARIANTS["untied"], tmp_path)
    tuning.run_sortie("--mp 2", tmp_path / "wide")
    tuning.run_sortie(f"--mp 2 --save-dtype {name} --save-shard-bytes 20000", out)
    assert len(list(out.glob("model-*.safetensors"))) > 2
    narrow = load(out, "auto")
    assert narrow.dtype == dtype
    torch.testing.assert_close(
        narrow.state_dict(), load(tmp_path / "wide", dtype).state_dict(), rtol=0, atol=0
    )
