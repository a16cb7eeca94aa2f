"""Registers the cases of torch_cases.py, and runs those for this launch's number of ranks."""

import functools
import os
import sys
from pathlib import Path

import pytest
import torch

from sortie.torch import Pipeline
from torch_models import OneProcess

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
FOLDER = Path(sys.argv[1])
CASES = {}

# A Pipeline takes a GPU if it finds one, and what it is compared with stays on the CPU.
assert_close = functools.partial(torch.testing.assert_close, check_device=False)


def case(ranks, *variants):
    def register(function):
        for variant in variants or [{}]:
            name = " ".join([function.__name__, *(f"{k}={v}" for k, v in variant.items())])
            if ranks == RANKS:
                CASES[name] = functools.partial(function, **variant)
        return function

    return register


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4, weight_decay=0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def compare(pipe, alone, batches, after_step=lambda: None, tolerance=2e-5):
    for inputs, target, keywords in batches:
        expected = alone.step(inputs, target, **keywords)
        assert pipe.step(inputs, target, **keywords) == pytest.approx(expected, rel=tolerance)
        assert pipe.grad_norm == pytest.approx(alone.grad_norm, rel=tolerance)
        after_step()
    weights = pipe.state_dict()
    assert list(weights) == list(alone.state_dict())
    assert_close(weights, alone.state_dict(), rtol=tolerance, atol=tolerance)


def pair(model, loss_fn, optimizer, clip_norm=None, **settings):
    alone = OneProcess(model, loss_fn, optimizer, clip_norm)
    return Pipeline(model, loss_fn, optimizer, clip_norm=clip_norm, **settings), alone


def main():
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    for name, run in CASES.items():
        if sys.argv[2:] and not any(part in name for part in sys.argv[2:]):
            continue
        run()
        if RANK == 0:
            print("passed:", name, flush=True)
    if RANK == 0:
        print(f"all {len(CASES)} passed")
