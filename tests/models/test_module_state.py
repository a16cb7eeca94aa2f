"""Checkpoints of Python tasks that are PyTorch modules."""

import numpy as np
import pytest
import torch

import sortie

ROWS = np.sin(np.arange(42, dtype=np.float32)).reshape(14, 3)


class Smoothing(torch.nn.Module):
    """Has state in a buffer and in the global generator."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean = self.mean + x.mean(0)
        return torch.nn.functional.dropout(x) + self.mean


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def train(kind, out, steps):
    torch.manual_seed(0)
    job = sortie.Job(data={"batch_size": 7}, optimizer={"name": "sgd", "lr": 0.1}, steps=steps)
    x = job.input("x", [-1, 3])
    task = job.task("all")
    y = task.op(sortie.Operator(kind(), returns=lambda x: x), x)
    job.loss(task.op("mse", task.op("linear", y, job.param("w", [3, 3])), x))
    return sortie.run(job, data=ROWS, out=out, checkpoint_every=2, resume=True).weights["w"]


def test_a_modules_buffers_and_its_dropout_resume(tmp_path):
    train(Smoothing, tmp_path / "parts", 2)
    resumed = train(Smoothing, tmp_path / "parts", 4)
    np.testing.assert_array_equal(resumed, train(Smoothing, tmp_path / "whole", 4))


def test_a_module_that_does_not_change_is_not_saved(tmp_path):
    train(lambda: torch.nn.Linear(3, 3).requires_grad_(False), tmp_path, 2)
    assert "op_states" not in (tmp_path / "checkpoints/step-00000002/manifest.json").read_text()


def test_state_that_state_dict_misses_is_refused(tmp_path):
    train(Counting, tmp_path, 2)
    with pytest.raises(sortie.InputError, match="has changed since its first call"):
        train(Counting, tmp_path, 4)


def test_a_write_to_an_input_is_caught_without_probing(tmp_path):
    with pytest.raises(sortie.RunError, match="it writes to an input"):
        train(lambda: torch.nn.ReLU(inplace=True), tmp_path, 1)
