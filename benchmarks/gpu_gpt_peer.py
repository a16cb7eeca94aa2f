"""PyTorch's side of gpu_gpt.py: eager, with autocast, SDPA and fused AdamW. Prints JSON."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpu_gpt import NO_PEER


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.ln1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ln2(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self, config: dict[str, int]) -> None:
        super().__init__()
        width, heads = config["n_embd"], config["n_head"]
        self.tokens = nn.Embedding(config["vocab_size"], width)
        self.positions = nn.Embedding(config["n_positions"], width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(config["n_layer"])))
        self.norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.blocks(self.tokens(ids) + self.positions.weight)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with config.json and tokens.bin")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--warm-up", type=int, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(NO_PEER)

    config = json.loads((args.folder / "config.json").read_text())
    raw = bytearray((args.folder / "tokens.bin").read_bytes())
    tokens = (torch.frombuffer(raw, dtype=torch.int16).long() & 0xFFFF).to(args.device)
    shape = (-1, args.batch, config["n_positions"])
    ids, labels = tokens[:-1].view(shape), tokens[1:].view(shape)
    torch.manual_seed(0)
    with torch.device(args.device):
        model = Gpt2(config)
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
