import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from sortie._errors import InputError
from sortie._files import PathLike

_SMALL_FILES = [
    "*.json",
    "merges.txt",
    "vocab.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*.jinja",
]
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors"]
# Repositories keep other frameworks' copies in folders, and a * would match those too.
_SKIPPED = ["onnx/*", "coreml/*", "original/*", "openvino/*", "runs/*", "trainer_state.json"]


def model(name: PathLike, *, revision: str | None = None) -> Path:
    """The folder of a model on the hub, downloaded into the hub's cache; or a local folder itself.

    The hub's own settings apply, such as HF_TOKEN, HF_HOME and HF_HUB_OFFLINE.
    """
    folder = _fetch(name, revision, _SMALL_FILES + _WEIGHTS)
    # A folder with only a config means fresh weights, which nobody asks the hub for.
    if not os.path.isdir(name) and not any(folder.glob("model*.safetensors")):
        raise InputError(
            f"{name} has no model.safetensors. Load it with transformers, call save_pretrained, "
            "and use that folder."
        )
    return folder


def _fetch(name: PathLike, revision: str | None, patterns: list[str]) -> Path:
    if os.path.isdir(name):
        return Path(name).absolute()
    if not isinstance(name, str):
        raise InputError(f"{name} is not a folder. Give a name on the hub as a str.")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=_SKIPPED
            )
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{name!r} is no folder, and the hub did not give it: {error}") from error


def tokenizer_of(name: PathLike) -> tuple[Any, Path]:
    """With the folder of its files. It downloads no weights."""
    folder = _fetch(name, None, _SMALL_FILES)
    # Without these, transformers may make a tokenizer that has no vocabulary.
    if not any((folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"{name} has no tokenizer files.")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), folder
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the tokenizer of {name}: {error}") from error


def context_of(folder: Path) -> int | None:
    config = _settings(folder / "config.json")
    context: int | None = config.get("max_position_embeddings", config.get("n_positions"))
    return context


def end_tokens_of(tokenizer: Any, folder: Path) -> set[int]:
    stated = [tokenizer.eos_token_id]
    for name in ("config.json", "generation_config.json"):
        ids = _settings(folder / name).get("eos_token_id")
        stated += ids if isinstance(ids, list) else [ids]
    return {id_ for id_ in stated if isinstance(id_, int)}


def _settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}.") from None
