"""Fine-tunes distilgpt2 on a text file, on two pipeline stages, and samples from the result.

python examples/finetune/finetune.py docs/architecture.md --prompt "Each rank"
"""

import argparse
import sys
import tempfile
from pathlib import Path

import sortie
from sortie import hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the model")
    parser.add_argument("--prompt", default="The")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--sequence-length", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--pp", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or Path(scratch, "tuned")
        job = sortie.Job(model={"path": hf.model(args.model)}, steps=args.steps)
        job.data = {
            "path": hf.tokenize(args.model, args.text, Path(scratch, "tokens.bin")),
            "batch_size": args.batch_size,
            "sequence_length": args.sequence_length,
            "shuffle": True,
        }
        job.optimizer = {"name": "adamw", "lr": args.lr, "clip_norm": 1, "decay": "cosine"}
        loss = sortie.run(job, out=out, pp=args.pp).metrics["loss"]
        print(f"The loss went from {loss[0]:.2f} to {loss[-1]:.2f}.\n")

        sample = hf.generate(out, args.prompt, max_new_tokens=48, temperature=args.temperature)
        print(args.prompt + sample)


if __name__ == "__main__":
    try:
        main()
    except sortie.Error as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, sortie.InputError) else 1)
