"""Stacked and bidirectional LSTMs on ragged batches, against torch.nn.LSTM on packed sequences."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from check_cases import read_metrics
from harness import sortie

WORDS, WIDTH, HIDDEN, CLASSES, MOST = 23, 6, 10, 5, 16
LENGTHS = [5, 9, 3, 1, 16, 7, 7, 2, 11]
BATCH, STEPS, LR = 5, 4, 0.5


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.stack = nn.LSTM(WIDTH, HIDDEN, num_layers=2, batch_first=True)
        self.both = nn.LSTM(HIDDEN, HIDDEN, bias=False, bidirectional=True, batch_first=True)
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, ids, lengths):
        x = pack_padded_sequence(self.embedding(ids), lengths, True, enforce_sorted=False)
        y, (_, c) = self.stack(x)
        z, (h, _) = self.both(y)
        z = pad_packed_sequence(z, True, total_length=MOST)[0]
        logits = self.head(h[0] + h[1] + c[0])
        return {"ahead": z[..., :HIDDEN], "back": z[..., HIDDEN:], "c1": c[1], "logits": logits}


def lstm(x, weights, outputs, more=""):
    return (
        f"task {{ op {{ type: 'lstm' inputs: {[x, 'n', *weights]} outputs: {outputs} {more} }} }}"
    )


@pytest.fixture
def case(tmp_path):
    """The model, its rows, and a job without an optimizer that has torch's own names."""
    torch.manual_seed(0)
    model = Model()
    rows = torch.randint(WORDS, (len(LENGTHS), MOST)), torch.tensor(LENGTHS)
    labels = torch.randint(CLASSES, (len(LENGTHS),))
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    lines = [
        f"{y};{' '.join(map(str, ids[:n].tolist()))}\n"
        for ids, n, y in zip(*rows, labels, strict=True)
    ]
    (tmp_path / "rows.csv").write_text("".join(lines))

    def named(prefix, suffix):
        return [
            name for name in model.state_dict() if name.startswith(prefix) and name.endswith(suffix)
        ]

    params = " ".join(
        f"param {{ name: '{name}' shape: {list(value.shape)} split: 0 }}"
        for name, value in model.state_dict().items()
    )
    reverse = "attr { name: 'reverse' b: true }"
    job = tmp_path / "job.pbtxt"
    job.write_text(f"""program {{
      input {{ name: 'ids' dtype: I64 shape: [-1, {MOST}] lengths: 'n' }}
      input {{ name: 'label' dtype: I64 shape: [-1] }}
      {params}
      task {{ op {{ type: 'embedding' inputs: ['ids', 'embedding.weight'] outputs: 'x' }} }}
      {lstm("x", named("stack", "l0"), ["y0", "h0", "c0"])}
      {lstm("y0", named("stack", "l1"), ["y1", "h1", "c1"])}
      {lstm("y1", named("both", "l0"), ["ahead", "last"])}
      {lstm("y1", named("both", "reverse"), ["back", "first"], reverse)}
      task {{
        op {{ type: 'add' inputs: ['last', 'first'] outputs: 'ends' }}
        op {{ type: 'add' inputs: ['ends', 'c0'] outputs: 'state' }}
        op {{ type: 'linear' inputs: ['state', 'head.weight', 'head.bias'] outputs: 'logits' }}
        op {{ type: 'cross_entropy' inputs: ['logits', 'label'] outputs: 'loss' }}
      }}
      loss: 'loss' fetch: ['ahead', 'back', 'c1', 'logits']
    }}
    weights: 'weights.safetensors' data {{ path: 'rows.csv' batch_size: {BATCH} }}
    """)
    return model, *rows, labels, job


def test_outputs_and_last_states_are_torchs(case, out):
    model, ids, lengths, _, job = case
    sortie("run", job, "--pp", 2, "--out", out).expect(0)
    torch.testing.assert_close(load_file(out / "outputs.safetensors"), model(ids, lengths))


@pytest.mark.parametrize("flags", ["", "--dp 2 --pp 2 --mp 2 --schedule zb-h1 --micro-batches 3"])
def test_gradients_and_trained_weights_are_torchs(case, out, flags):
    model, ids, lengths, labels, job = case
    job.write_text(job.read_text() + f"optimizer {{ name: 'sgd' lr: {LR} }} steps: {STEPS}")
    sortie("run", job, *flags.split(), "--out", out).expect(0)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    batches = torch.arange(len(LENGTHS)).split(BATCH) * 2
    for rows, line in zip(batches, read_metrics(out), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(ids[rows], lengths[rows])["logits"], labels[rows])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-5)
    torch.testing.assert_close(load_file(out / "model.safetensors"), dict(model.state_dict()))
