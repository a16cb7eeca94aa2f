import os
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, overload

from sortie import _run
from sortie._errors import InputError
from sortie._files import PathLike
from sortie.hf import _hub
from sortie.hf._conversation import Conversation
from sortie.hf._lines import BadLine
from sortie.hf._template import Template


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
    for text in texts:
        if not isinstance(text, str):
            raise InputError(
                f"a prompt must be a str, not {text!r:.80}. sortie.generate takes ids."
            )
    answers = (_answer if chat else _continue)(folder, tokenizer, texts, options)
    return answers[0] if isinstance(prompt, str) else answers


def _continue(folder: Path, tokenizer: Any, texts: list[str], options: dict[str, Any]) -> list[str]:
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    prompts = [list(tokenizer(text, verbose=False).input_ids) or start for text in texts]
    continuations = []
    for ids, new in zip(prompts, _run.generate(folder, prompts, **options), strict=True):
        # Decoded alone, the first new token could lose its leading space.
        whole = _decode(tokenizer, [*ids, *new])
        continuations.append(whole[len(os.path.commonprefix([_decode(tokenizer, ids), whole])) :])
    return continuations


def _answer(folder: Path, tokenizer: Any, texts: list[str], options: dict[str, Any]) -> list[str]:
    def asking(text: str) -> Conversation:
        return Conversation([{"role": "user", "content": text}])

    try:
        end_tokens = _hub.end_tokens_of(tokenizer, folder)
        template = Template(tokenizer, tokenizer.get_chat_template(), asking("?"), end_tokens)
        rendered = [template.render(asking(text), prompt=True) for text in texts]
    except (BadLine, ValueError) as error:
        raise InputError(f"cannot chat with {folder}: {error}") from None
    prompts = [tokenizer(t, add_special_tokens=False, verbose=False).input_ids for t in rendered]
    ending = template.ending
    closing = ending.closing.strip() if ending and not ending.tokens else ""
    answers = []
    # A folder need not name what ends a turn in its template, and that need not be one token.
    for new in _run.generate(folder, prompts, **options):
        answer = _decode(tokenizer, takewhile(lambda id_: id_ not in template.stops, new))
        answers.append(answer.partition(closing)[0] if closing else answer)
    return answers


def _decode(tokenizer: Any, ids: Iterable[Any]) -> str:
    how = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(list(map(int, ids)), **how))
