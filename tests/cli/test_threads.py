"""How many threads a rank takes, and that no result depends on it."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import CASES, case_job, sortie

CORES = sorted(os.sched_getaffinity(0))


def threads_of(*flags: object, cores: list[int]) -> list[int]:
    pinned = {"preexec_fn": lambda: os.sched_setaffinity(0, cores)}
    ended = sortie("run", case_job("mlp"), "--device", "cpu", "--v", 1, *flags, **pinned).expect(0)
    return [int(count) for count in re.findall(r"computes on CPU, (\d+) thread", ended.stderr)]


def test_ranks_share_out_their_cores_unless_the_job_says():
    if int(re.search(r"Cores: (\d+) of", sortie("doctor").stdout)[1]) < 2:
        pytest.skip("this process has one core")
    assert threads_of(cores=CORES[:2]) == [2]
    assert threads_of(cores=CORES[:1]) == [1]
    assert threads_of("--pp", 2, cores=CORES[:2]) == [1, 1]
    assert threads_of("--pp", 3, cores=CORES[:2]) == [1, 1, 1]
    assert threads_of("--pp", 2, "--threads", 3, cores=CORES[:2]) == [3, 3]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_run_that_resumes_on_other_cores_ends_with_the_same_bits(family, tmp_path: Path):
    # Large enough for every kernel to be cut, and for OpenBLAS to take the head. No size is round.
    sizes = {
        "gpt2": {"n_layer": 1, "n_embd": 132, "n_head": 3, "n_positions": 64},
        "llama": {
            "num_hidden_layers": 1,
            "hidden_size": 132,
            "intermediate_size": 350,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
        },
    }
    config = {"model_type": family, "vocab_size": 8111} | sizes[family]
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    job = tmp_path / "job.pbtxt"
    job.write_text(
        f"""model {{ path: "model" }} device: "cpu" checkpoint {{ every: 1 }}
        data {{ path: "{CASES}/gpt2/tokens.bin" batch_size: 7 sequence_length: 37 }}
        optimizer {{ name: "adamw" lr: 0.01 clip_norm: 0.1 }}"""
    )
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    sortie("run", job, "--steps", 2, "--threads", 1, "--out", whole).expect(0)
    sortie("run", job, "--steps", 1, "--threads", 2, "--out", resumed).expect(0)
    sortie("run", job, "--steps", 2, "--threads", 5, "--out", resumed, "--resume").expect(0)
    model = "model.safetensors"
    assert (whole / model).read_bytes() == (resumed / model).read_bytes()

    def totals(out: Path) -> list[tuple[float, float]]:
        steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [(step["loss"], step["grad_norm"]) for step in steps]

    assert totals(whole) == totals(resumed)
