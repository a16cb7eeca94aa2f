"""Cases of torch_cases.py: random numbers, batches, saved state and the script's own model."""

import copy
import dataclasses
import functools
import io
import random
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import sortie
import torch_models as models
from sortie.torch import Pipeline
from torch_harness import FOLDER, RANK, adamw, assert_close, case, pair, sgd

assert_same = functools.partial(assert_close, rtol=0, atol=0)


def refused(message):
    return pytest.raises(sortie.InputError, match=message)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class Noisy(nn.Linear):
    def __init__(self, recompute=False):
        super().__init__(4, 4)
        self.recompute = recompute

    def forward(self, x):
        def work(x):
            return F.dropout(F.linear(x, self.weight, self.bias), 0.5, self.training)

        return checkpoint(work, x, use_reentrant=False) if self.recompute else work(x)


@case(2)
def dropout_follows_from_the_step_the_layer_and_the_micro_batch():
    def train(recompute=False, seed=0, **settings):
        torch.manual_seed(0)
        layers = [Noisy(recompute) for _ in range(4)]
        x, y = torch.randn(2, 8, 4)
        torch.manual_seed(seed)
        pipe = Pipeline(layers, F.mse_loss, sgd, **settings)
        return [pipe.step(x, y) for _ in range(3)]

    expected = train(micro_batches=4)
    assert train(micro_batches=4, cuts=[1], recompute=True) == expected
    assert train(micro_batches=4, schedule="zb-v") == pytest.approx(expected, rel=1e-6)
    assert train(micro_batches=2, dp=2) == pytest.approx(expected, rel=1e-6)
    assert train(micro_batches=4, seed=1) != pytest.approx(expected, rel=1e-3)


@case(2, {"pp": 2}, {"dp": 2})
def layers_draw_anew_and_leave_the_scripts_generators_alone(**settings):
    def noise(x):
        draws()
        return torch.cat([x, torch.rand(len(x), 1, device=x.device)], 1)

    seed_all(0)
    expected = draws()
    layers = [nn.Linear(1, 1), noise, noise, nn.Identity()]
    seed_all(0)
    pipe = Pipeline(layers, lambda o, _: o.mean(), sgd, micro_batches=2, **settings)
    x = torch.ones(4, 1)
    numbers = [pipe.eval(x), pipe.eval(x)]
    pipe.step(x, x)
    assert len(torch.cat([*numbers, pipe.eval(x)])[:, 1:].unique()) == 3 * 4 * 2
    assert draws() == expected


@case(2, {"pp": 2}, {"dp": 2})
def every_step_compares_the_batches(**settings):
    layers = [nn.Linear(20_000, 1), lambda x, gain=1, unread=None: x * gain]
    pipe = Pipeline(layers, F.mse_loss, sgd, **settings)
    torch.manual_seed(0)
    x, y = torch.randn(4, 20_000), torch.randn(4, 1)
    pipe.step(x, y)
    before, changed = pipe.state_dict(), x.clone()
    changed[2, 777] += RANK
    for inputs in (changed, x.roll(RANK, 0), x.flip(1) if RANK else x):
        with refused("ranks 0 and 1 differ in step 2's inputs"):
            pipe.step(inputs, y)
    with refused(r"differ in eval\(\)'s target"):
        pipe.eval(x, y + RANK)
    with refused("differ in step 2's gain"):
        pipe.step(x, y, gain=y + RANK)
    with refused("differ in step 2's unread"):
        pipe.step(x, y, unread=y.numpy() + RANK)
    assert_same(pipe.state_dict(), before)
    assert pipe.steps == 1


@dataclasses.dataclass(frozen=True, slots=True)
class Extras:
    scale: torch.Tensor
    shared: torch.Tensor
    shifts: dict


@case(1)
@case(2, {"dp": 2})
def rows_are_cut_wherever_they_are(**settings):
    def layer(x, mask, extras):
        x = flex_attention(x[:, None], x[:, None], x[:, None], block_mask=mask)[:, 0]
        return x * extras.scale + extras.shared + x.new_tensor(extras.shifts["array"])

    torch.manual_seed(0)
    pipe = Pipeline([layer], F.mse_loss, sgd, micro_batches=2, **settings)
    with pipe.device:
        x, scale = torch.randn(5, 8, 16), torch.randn(5, 1, 1)
        extras = Extras(scale, torch.randn(16), {"array": scale.cpu().numpy()})
        document = torch.arange(8) >= torch.tensor([[1], [3], [5], [7], [2]])
    mask = create_block_mask(
        lambda b, h, q, k: document[b, q] == document[b, k], 5, 1, 8, 8, device=pipe.device
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is not compiled
        assert_close(pipe.eval(x, mask=mask, extras=extras), layer(x, mask, extras))
    for hidden in (types.SimpleNamespace(scale=scale), lambda: scale, [1, 2, 3, 4, 5]):
        with refused("extras has a .* cut into micro-batches"):
            pipe.eval(x, mask=mask, extras=hidden)


@case(2, {"pp": 2}, {"dp": 2})
def a_load_gives_the_same_bits(**settings):
    def make(seed, **settings):
        seed_all(seed)
        layers = [Noisy(), nn.BatchNorm1d(4), Noisy(), Noisy()]
        pipe = Pipeline(layers, F.mse_loss, adamw, local_batch_norm=True, **settings)
        decay = 0.5 if "0" in pipe.layers else 0.9
        return pipe, torch.optim.lr_scheduler.ExponentialLR(pipe.optimizer, decay)

    def train(pipe, scheduler):
        losses = []
        for _ in range(2):
            losses.append(pipe.step(*torch.randn(2, 16, 4) * random.random()))
            scheduler.step()
        return losses, pipe.eval(*torch.randn(2, 16, 4)), pipe.state_dict(), draws()

    path = FOLDER / "bits.pt"
    pipe, scheduler = make(0, **settings)
    train(pipe, scheduler)
    pipe.save(path, scheduler=scheduler.state_dict(), rank=RANK, epoch=3)
    expected = train(pipe, scheduler)
    pipe, scheduler = make(1, **settings)
    extras = pipe.load(path)
    assert extras["rank"] == RANK
    scheduler.load_state_dict(extras["scheduler"])
    assert_same(train(pipe, scheduler), expected)

    if "pp" in settings:
        with refused("saved with different settings"):
            make(0, dp=2)[0].load(path)
    else:
        extras = make(0, pp=2)[0].load(path)
        assert extras["epoch"] == 3
        with refused('"rank" differed between the ranks'):
            extras.get("rank")


@case(1)
@case(2)
def a_file_of_release_0_1_loads_whole():
    layers = [nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)]
    pipe = Pipeline(layers, F.mse_loss, lambda p: torch.optim.AdamW(p, 0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(pipe.optimizer, 1, 0.5)
    extras = pipe.load(Path(__file__).with_name("torch_saved_by_0.1.pt"))
    scheduler.load_state_dict(extras["scheduler"])
    assert (pipe.steps, extras["epoch"]) == (2, 7)
    x = torch.arange(8.0).view(4, 2) / 8
    for loss in (0.32873929, 0.24882049):  # as that release went on
        assert pipe.step(x, x[:, :1]) == pytest.approx(loss, rel=1e-5)
        scheduler.step()


@case(2)
def the_scripts_model_is_stale_until_it_is_updated():
    model = models.transformer()
    pipe, alone = pair(model, models.token_loss, sgd)
    for ids, labels, _ in models.token_batches()[:2]:
        pipe.step(ids, labels)
        alone.step(ids, labels)
        with refused("stale here. Call pipe.update_model"):
            model.state_dict()
        pipe.update_model(model)
        assert_close(model.state_dict(), alone.state_dict())
    pipe.step(ids, labels)
    model.load_state_dict(pipe.state_dict())
    assert_same(model.state_dict(), pipe.state_dict())
    with refused("finds in no layer"):
        pipe.update_model(copy.deepcopy(model))

    pipe = Pipeline([models.Embed, models.Block], models.token_loss, sgd)
    model = nn.Sequential(models.Embed(), models.Block())
    pipe.update_model(model)
    assert_same(model.state_dict(), pipe.state_dict())


@case(2)
def stale_weights_have_no_way_out():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 4)
    pipe = Pipeline(model, F.mse_loss, sgd)
    pipe.step(x, x)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.clamp_(-0.3, 0.3).data[0].zero_()
    weights, other = pipe.state_dict(), copy.deepcopy(model.cpu().double().float())
    for use in (
        *(model.state_dict, other.state_dict, lambda: torch.save(model, io.BytesIO())),
        *(lambda: model(x), lambda: x.add_(model[1 - RANK].weight.data)),  # as to merge an adapter
    ):
        with refused("stale here"):
            use()
    for name, parameter in other.named_parameters():
        parameter.data.copy_(weights[name])
    model.load_state_dict(weights)
    for one in (model, other):
        torch.save(one, file := io.BytesIO())
        assert b"sortie" not in file.getvalue()
        assert_same(one.state_dict(), weights)
