"""Small models, their batches, and what one process makes of them."""

import copy
import inspect
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH = 29, 16


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(12, WIDTH))

    def forward(self, ids):
        return self.tokens(ids) + self.positions[: ids.shape[1]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x, keep=None):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + (mixed if keep is None else mixed * keep[..., None])
        return x + self.mlp(x)


def transformer(blocks=2):
    torch.manual_seed(0)
    embed, head = Embed(), nn.Linear(WIDTH, VOCABULARY, bias=False)
    nn.init.normal_(embed.tokens.weight, std=0.3)
    head.weight = embed.tokens.weight
    return nn.Sequential(embed, *(Block() for _ in range(blocks)), head)


def token_loss(logits, labels):
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total, (labels != -100).sum()


def token_batches(shapes=((8, 6),) * 5):
    generator = torch.Generator().manual_seed(1)
    batches = []
    for shape in shapes:
        ids, labels = torch.randint(VOCABULARY, (2, *shape), generator=generator)
        labels[torch.rand(shape, generator=generator) < 0.3] = -100
        keep = torch.rand(shape, generator=generator)
        batches.append((ids, labels, {"keep": keep}))
    return batches


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        # Not 1 x 1: with few channels, and those last, PyTorch's AVX2 backward corrupts the heap.
        self.skip = nn.Conv2d(inputs, outputs, 2, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet():
    """With 4 stages, the second starts by changing its input in place."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(Residual(4, 4, 1), Residual(4, 8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(8, 5),
    )
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_()
            module.running_var.uniform_(0.5, 2)
            module.eval()
    return model.to(memory_format=torch.channels_last)


def image_batches():
    torch.manual_seed(1)
    return [(torch.randn(rows, 3, 8, 8), torch.randint(5, (rows,)), {}) for rows in (7, 7, 3, 1, 6)]


class Flow(NamedTuple):
    hidden: torch.Tensor
    ids: torch.Tensor
    extras: dict


class Fan(nn.Module):
    """Has a sparse gradient, and an output that nothing reads."""

    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, sparse=sparse)
        self.unread = nn.Linear(WIDTH, 3)

    def forward(self, ids):
        hidden = self.table(ids)
        return Flow(hidden, ids, {"odd": ids % 2 == 1, "scale": 0.5, "no": self.unread(hidden)})


class Twice(nn.Module):
    """Uses one weight twice, another never, and a third only for some rows."""

    def __init__(self):
        super().__init__()
        self.again, self.never, self.rare = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.offset = nn.Parameter(torch.randn(WIDTH))

    def forward(self, flow):
        hidden = self.again(self.frozen(self.again(flow.hidden).tanh()))
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * 2)
        rare = (flow.ids[:, :1] < 3)[..., None]
        if rare.any():
            hidden = hidden + self.rare(hidden) * rare
        offsets = self.offset.expand_as(hidden) * flow.extras["scale"]
        return hidden * flow.extras["odd"][..., None], offsets, flow.ids


class Join(nn.Module):
    def forward(self, hidden, offsets, ids):
        return hidden + offsets + ids[..., None] / VOCABULARY


class Spectral(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.gains = nn.Parameter(torch.randn(4, dtype=dtype.to_complex()))

    def forward(self, x):
        return torch.fft.ifft(torch.fft.fft(x) * self.gains).real


def oddities(sparse=False):
    torch.manual_seed(0)
    return nn.Sequential(Fan(sparse), Twice(), Join(), nn.Linear(WIDTH, VOCABULARY))


def forward(model, value, keywords):
    for layer in model:
        taken = {
            k: v for k, v in keywords.items() if k in inspect.signature(layer.forward).parameters
        }
        value = layer(*value) if type(value) is tuple else layer(value, **taken)
    return value


def mean_loss(loss_fn, output, target):
    loss = loss_fn(output, target)
    return loss[0] / loss[1] if isinstance(loss, tuple) else loss


class OneProcess:
    """Plain PyTorch on whole batches, with a Pipeline's methods."""

    def __init__(self, model, loss_fn, optimizer, clip_norm=None):
        self.model, self.loss_fn, self.clip_norm = copy.deepcopy((model, loss_fn, clip_norm))
        self.optimizer = optimizer(list(self.model.parameters()))
        self.state_dict = self.model.state_dict

    def step(self, inputs, target, **keywords):
        self.optimizer.zero_grad()
        loss = mean_loss(self.loss_fn, forward(self.model, inputs, keywords), target)
        loss.backward()
        gradients = [one.grad for one in self.model.parameters() if one.grad is not None]
        self.grad_norm = torch.cat([one.to_dense().flatten() for one in gradients]).norm().item()
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
        self.optimizer.step()
        return loss.item()
