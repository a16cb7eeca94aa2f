import os
from collections.abc import Sequence
from typing import Any, overload

from sortie import _run
from sortie._errors import InputError
from sortie._files import PathLike
from sortie.hf import _hub


@overload
def generate(model: PathLike, prompt: str, *, chat: bool = False, **options: Any) -> str: ...


@overload
def generate(
    model: PathLike, prompt: Sequence[str], *, chat: bool = False, **options: Any
) -> list[str]: ...


def generate(
    model: PathLike, prompt: str | Sequence[str], *, chat: bool = False, **options: Any
) -> str | list[str]:
    """Continues a text, or each of several, and returns the new text.

    Args:
        model: A folder, such as the `out` of a fine-tuning, or a name on the hub.
        chat: The prompt is a user's message, and goes through the model's chat template.
        options: Those of `sortie.generate`, as in `max_new_tokens=64, temperature=0.8, pp=2`.
    """
    folder = _hub.model(model)
    tokenizer, _ = _hub.tokenizer_of(folder)
    if chat and not tokenizer.chat_template:
        raise InputError(f"{model} has no chat template. Leave chat=True out.")
    texts = [prompt] if isinstance(prompt, str) else list(prompt)
    prompts = [_encode(tokenizer, text, chat) for text in texts]
    answers = [
        _decode(tokenizer, ids, list(map(int, new)), chat)
        for ids, new in zip(prompts, _run.generate(folder, prompts, **options), strict=True)
    ]
    return answers[0] if isinstance(prompt, str) else answers


def _encode(tokenizer: Any, text: str, chat: bool) -> list[int]:
    if not isinstance(text, str):
        raise InputError(f"a prompt must be a str, not {text!r:.80}. sortie.generate takes ids.")
    if chat:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = list(tokenizer(text, add_special_tokens=not chat, verbose=False).input_ids)
    return ids if ids or tokenizer.bos_token_id is None else [tokenizer.bos_token_id]


def _decode(tokenizer: Any, prompt: list[int], new: list[int], chat: bool) -> str:
    def decode(ids: list[int]) -> str:
        how = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(tokenizer.decode(ids, **how))

    if chat:
        return decode(new)
    # Decoded alone, the first new token could lose its leading space.
    whole = decode(prompt + new)
    return whole[len(os.path.commonprefix([decode(prompt), whole])) :]
