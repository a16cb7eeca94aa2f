"""PyTorch's side of gpu_gpt.py: F32 weights, autocast, SDPA and fused AdamW. Prints JSON.

`compiled` also compiles each block and the loss, keeps the residual stream in bf16, and pads the
vocabulary to a multiple of 64.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpu_gpt import MODES, NO_PEER


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [batch, length, heads, head size]."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
    return mixed.transpose(1, 2).flatten(2)


class Gpt2Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.ln1(x)).unflatten(-1, (3, self.heads, -1))
        x = x + self.proj(attend(*qkv.unbind(2)))
        return x + self.down(F.gelu(self.up(self.ln2(x)), approximate="tanh"))


class LlamaBlock(nn.Module):
    def __init__(self, config: dict[str, Any], length: int) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.heads = [config["num_attention_heads"], *2 * [config["num_key_value_heads"]]]
        size = width // self.heads[0]
        self.norm1, self.norm2 = (nn.RMSNorm(width, config["rms_norm_eps"]) for _ in range(2))
        self.qkv = nn.Linear(width, sum(self.heads) * size, bias=False)
        self.proj = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        speeds = config["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        angles = torch.arange(length)[:, None, None] * speeds
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        x = x + self.proj(attend(self.rotate(q), self.rotate(k), v))
        gate, up = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self, config: dict[str, Any], length: int, compiled: bool) -> None:
        super().__init__()
        if config["model_type"] == "gpt2":
            width = config["n_embd"]
            blocks = [Gpt2Block(width, config["n_head"]) for _ in range(config["n_layer"])]
            self.positions, self.norm = nn.Embedding(length, width), nn.LayerNorm(width)
        else:
            width = config["hidden_size"]
            blocks = [LlamaBlock(config, length) for _ in range(config["num_hidden_layers"])]
            self.positions, self.norm = None, nn.RMSNorm(width, config["rms_norm_eps"])
        padding = -config["vocab_size"] % 64 if compiled else 0
        self.tokens = nn.Embedding(config["vocab_size"] + padding, width)
        self.blocks = nn.Sequential(*blocks)
        self.stream = torch.bfloat16 if compiled else torch.float32
        self.loss = torch.compile(self.head) if compiled else self.head
        for block in blocks if compiled else []:
            block.compile()
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def head(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.tokens(ids) if self.positions is None else self.tokens(ids) + self.positions.weight
        return self.loss(self.blocks(x.to(self.stream)), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with config.json and tokens.bin")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--mode", choices=MODES, default="eager")
    parser.add_argument("--warm-up", type=int, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(NO_PEER)

    config = json.loads((args.folder / "config.json").read_text())
    raw = bytearray((args.folder / "tokens.bin").read_bytes())
    tokens = torch.frombuffer(raw, dtype=torch.int32).long().to(args.device)
    shape = (-1, args.batch, args.length)
    ids, labels = tokens[:-1].view(shape), tokens[1:].view(shape)
    torch.manual_seed(0)
    with torch.device(args.device):
        model = Model(config, args.length, args.mode == "compiled")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.1, fused=True)

    def train(steps: range) -> float:
        """Waits for the device only at the end, which is PyTorch's best case."""
        for step in steps:
            with torch.autocast(args.device, dtype=torch.bfloat16):
                loss = model(ids[step], labels[step])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return float(loss.item())

    train(range(args.warm_up))
    timed = range(args.warm_up, len(ids))
    started = time.perf_counter()
    loss = train(timed)
    step_ms = (time.perf_counter() - started) * 1e3 / len(timed)
    print(json.dumps({"step_ms": step_ms, "loss": loss, "version": torch.__version__}))


if __name__ == "__main__":
    main()
