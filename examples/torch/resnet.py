"""Fine-tunes a timm ResNet, as a pipeline of its own modules.

    sortie run --pp 2 examples/torch/resnet.py [FOLDER]

FOLDER has a folder of images for each class. Without it, the model learns to tell stripes apart.
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

from sortie.torch import Pipeline

Batches = Iterator[tuple[Tensor, Tensor]]


def layers_of(model: Any) -> dict[str, nn.Module]:
    """Under their own names, so that the Pipeline's state dict is the model's."""
    layers = {}
    for name, child in model.named_children():
        if name.startswith("layer"):
            layers.update({f"{name}.{index}": block for index, block in enumerate(child)})
        else:
            layers[name] = child
    return layers


def stripes(batch: int, size: int) -> Batches:
    """Noisy images, with rows for class 0 and columns for class 1."""
    wave = torch.arange(size).sin().expand(size, size)
    patterns = torch.stack([wave.T, wave])
    generator = torch.Generator().manual_seed(0)
    while True:
        labels = torch.randperm(batch, generator=generator) % 2
        noise = torch.randn(batch, 3, size, size, generator=generator)
        yield patterns[labels, None] + 0.3 * noise, labels


def shuffled(images: Any, batch: int) -> Batches:
    generator = torch.Generator().manual_seed(0)  # every rank reads the same batches
    while True:
        yield from torch.utils.data.DataLoader(images, batch, shuffle=True, generator=generator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--tiny", action="store_true", help="a small fresh model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--save", help="a file for the tuned state dict")
    args = parser.parse_args()

    torch.manual_seed(0)
    images = ImageFolder(args.folder) if args.folder else None
    model = timm.create_model(
        "test_resnet" if args.tiny else args.model,
        pretrained=not args.tiny,
        num_classes=len(images.classes) if images else 2,
    )
    batches = stripes(args.batch, 32)
    if images:
        images.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        batches = shuffled(images, args.batch)
    # In training mode, they would take each micro-batch's statistics, which depend on the mesh.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()

    lr = 1e-2 if args.tiny else 1e-4
    pipe = Pipeline(layers_of(model), F.cross_entropy, lambda p: torch.optim.AdamW(p, lr))
    for inputs, labels in itertools.islice(batches, args.steps):
        loss = pipe.step(inputs, labels)
        if pipe.rank == 0:
            print(f"step {pipe.steps}: loss {loss:.4f}, gradient norm {pipe.grad_norm:.3f}")

    inputs, labels = next(batches)
    logits = pipe.eval(inputs).cpu()
    pipe.update_model(model)
    if pipe.rank == 0:
        model.cpu()
        verdict = "agrees" if torch.allclose(model.eval()(inputs), logits, atol=1e-3) else "differs"
        right = (logits.argmax(1) == labels).sum().item()
        print(f"{right} of the next {len(labels)} images are right, and the whole model {verdict}.")
        if args.save:
            torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
