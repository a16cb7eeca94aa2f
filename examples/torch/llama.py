"""Fine-tunes a transformers Llama on a text file, as a pipeline of its own modules.

sortie run --pp 2 examples/torch/llama.py README.md --save tuned
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from sortie.torch import Pipeline


class Decoder(nn.Module):
    """One decoder layer, with the rotary angles that the whole model would have handed it."""

    def __init__(self, layer: nn.Module, rotary: nn.Module) -> None:
        super().__init__()
        self.layer, self.rotary = layer, rotary

    def forward(self, hidden: Tensor) -> Any:
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        # Without a mask, SDPA attention is causal.
        output = self.layer(hidden, position_embeddings=self.rotary(hidden, positions))
        return output[0] if isinstance(output, tuple) else output


def layers_of(model: Any) -> dict[str, nn.Module]:
    """If the head is tied to the embedding, the Pipeline sees that they share a parameter."""
    body = model.model
    decoders = {
        f"model.layers.{index}": Decoder(layer, body.rotary_emb)
        for index, layer in enumerate(body.layers)
    }
    ends = {"model.norm": body.norm, "lm_head": model.lm_head}
    return {"model.embed_tokens": body.embed_tokens, **decoders, **ends}


def loss_fn(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def load(args: argparse.Namespace) -> tuple[Any, Any, Tensor]:
    """The model, its tokenizer and the text's tokens."""
    text = args.text.read_text(encoding="utf-8")
    if args.tiny:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=256, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
        return LlamaForCausalLM(config), None, torch.tensor(list(text.encode()))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = LlamaForCausalLM.from_pretrained(args.model, attn_implementation="sdpa")
    return model.float().train(), tokenizer, torch.tensor(tokenizer(text, verbose=False).input_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tiny", action="store_true", help="a small fresh model that reads bytes")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--save", help="a folder for the tuned model")
    args = parser.parse_args()

    torch.manual_seed(0)  # every rank draws the same batches
    model, tokenizer, tokens = load(args)
    if len(tokens) <= args.length:
        parser.error(f"{args.text} has only {len(tokens)} tokens. Lower --length.")
    windows = tokens.unfold(0, args.length + 1, 1)
    batches = torch.randint(len(windows), (args.steps, args.batch))

    lr = 1e-2 if args.tiny else 1e-4
    pipe = Pipeline(layers_of(model), loss_fn, lambda p: torch.optim.AdamW(p, lr), clip_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(pipe.optimizer, args.steps)
    for rows in batches:
        loss = pipe.step(windows[rows, :-1], windows[rows, 1:])
        scheduler.step()
        if pipe.rank == 0:
            print(f"step {pipe.steps}: loss {loss:.4f}, gradient norm {pipe.grad_norm:.3f}")

    sample = windows[:1]
    loss = pipe.eval(sample[:, :-1], sample[:, 1:])
    pipe.update_model(model)
    if pipe.rank == 0:
        whole = model.cpu().eval()(sample, labels=sample).loss.item()
        verdict = "agrees" if abs(whole - loss) < 1e-3 else "differs"
        print(f"The first window has loss {loss:.4f}, and the whole model {verdict}: {whole:.4f}")
        for part in (model, tokenizer) if args.save else ():
            if part is not None:
                part.save_pretrained(args.save)


if __name__ == "__main__":
    main()
