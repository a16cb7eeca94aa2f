"""Conversations in JSON Lines to training data in which only the assistant's turns count."""

import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from sortie._arrays import Array, write_arrays
from sortie._errors import InputError
from sortie._files import PathLike
from sortie.hf._hub import tokenizer_of
from sortie.hf._lines import input_files, lines_of

IGNORED = -100
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}]}'
_MOST_NAMED = 10
_MARKS_ITS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")

Messages = list[dict[str, Any]]


class _BadLine(Exception):
    pass


def chat_data(
    model: PathLike,
    jsonl: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    max_length: int | None = None,
    template: str | None = None,
) -> Path:
    """Writes a safetensors file for `data.path`, with a row for each line, and returns its path.

    Args:
        model: A folder, or a name on the hub.
        jsonl: Each line is `{"messages": [{"role": ..., "content": ...}, ...]}`, or just the list.
        max_length: Longer conversations are cut to this many tokens, with a warning.
        template: A Jinja chat template, instead of the model's own.

    Raises:
        InputError: It names the bad lines, and nothing is written.
    """
    paths = input_files(jsonl, out)
    tokenizer, folder = tokenizer_of(model)
    if template is None and not tokenizer.chat_template:
        raise InputError(f"{model} has no chat template. Use an instruct model, or give template=.")
    if max_length is not None and max_length < 2:
        raise InputError(f"max_length must be at least 2, not {max_length}.")
    context = _context_of(folder)

    rows: list[Array] = []
    faults: list[str] = []
    cut: list[str] = []
    for path in paths:
        for number, line in enumerate(lines_of(path), 1):
            if not line.strip():
                continue
            try:
                row = _encode(tokenizer, template, *_parse(line))
                rows.append(_fit(row, max_length, context))
                if rows[-1].shape != row.shape:
                    cut.append(f"{path}:{number}")
            except _BadLine as fault:
                faults.append(f"{path}:{number}: {fault}")
    if faults:
        raise InputError(_some(faults, "\n"))
    if not rows:
        raise InputError(f"{paths[0]} has no conversation. Each line is {_EXAMPLE}.")
    if cut:
        warnings.warn(f"cut to {max_length} tokens: {_some(cut, ', ')}", stacklevel=2)
    write_arrays(Path(out), _pad(rows, tokenizer.pad_token_id or tokenizer.eos_token_id or 0))
    return Path(out)


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else []
    return separator.join(items[:_MOST_NAMED] + more)


def _context_of(folder: Path) -> int | None:
    file = folder / "config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    context: int | None = config.get("max_position_embeddings", config.get("n_positions"))
    return context


def _parse(line: str) -> tuple[Messages, Any]:
    """The messages and the tools."""
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise _BadLine(
            f"not JSON at column {error.colno}: {error.msg}. Put each conversation on one line."
        ) from None
    except UnicodeEncodeError:
        raise _BadLine("it has half of a surrogate pair, which is no character.") from None
    except (RecursionError, ValueError) as error:
        raise _BadLine(f"cannot read its JSON: {error}.") from None
    messages = record.get("messages") if isinstance(record, dict) else record
    if not isinstance(messages, list):
        raise _BadLine(f"it has no list of messages. Write {_EXAMPLE}.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or "role" not in message:
            raise _BadLine(f'message {number} has no "role". Write {_EXAMPLE}.')
        if message["role"] not in _ROLES:
            raise _BadLine(
                f"message {number} has the role {message['role']!r:.40}. Use {', '.join(_ROLES)}."
            )
        if message.get("content") is None and message.get("tool_calls"):
            message["content"] = ""
        if isinstance(parts := message.get("content"), list) and all(map(_is_text, parts)):
            message["content"] = "".join(part["text"] for part in parts)
        if not isinstance(message.get("content"), str):
            raise _BadLine(f'message {number} needs a "content" that is a string, or text parts.')
        if message.get("weight") not in (None, 0, 1):
            raise _BadLine(f'message {number} has a "weight" that is neither 0 nor 1.')
    if not any(map(_is_learnt, messages)):
        raise _BadLine("it has no assistant's turn that counts, so nothing would be learnt.")
    if messages[0]["role"] == "assistant":
        raise _BadLine("it starts with the assistant. Put a system or a user message first.")
    return messages, record.get("tools") if isinstance(record, dict) else None


def _is_learnt(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _encode(tokenizer: Any, template: str | None, messages: Messages, tools: Any) -> Array:
    """The ids, and under them the labels."""

    def apply(part: Messages, **how: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(part, tools=tools, chat_template=template, **how)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise _BadLine(f"the chat template refuses it: {error}") from None

    source = tokenizer.get_chat_template(template, tools)
    if "tool_calls" not in source and any(message.get("tool_calls") for message in messages):
        raise _BadLine("the chat template would drop its tool_calls. Give a template= with them.")
    if _MARKS_ITS_TURNS.search(source):
        marked = apply(messages, return_dict=True, return_assistant_tokens_mask=True)
        ids, counts = marked["input_ids"], np.array(marked["assistant_masks"], bool)
        _unmark_weightless(counts, messages)
        return np.array([ids, np.where(counts, ids, IGNORED)], np.int32)

    # A turn is what the template adds to its prompt. Tokens may merge there, so letters decide.
    text = apply(messages, tokenize=False)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    first, last = np.array(encoded.offset_mapping).reshape(-1, 2).T
    counts = np.zeros(len(first), bool)
    for index, message in enumerate(messages):
        if not _is_learnt(message):
            continue
        prompt = apply(messages[:index], tokenize=False, add_generation_prompt=True)
        end = len(os.path.commonprefix([text, apply(messages[: index + 1], tokenize=False)]))
        if not text.startswith(prompt) or message["content"].strip() not in text[len(prompt) : end]:
            raise _BadLine(
                f"the chat template rewrites message {index + 1} or those before it, so that turn "
                "cannot be found. Give a template= that marks turns with {% generation %}."
            )
        counts |= (last > len(prompt)) & (first < end)
    return np.array([encoded.input_ids, np.where(counts, encoded.input_ids, IGNORED)], np.int32)


def _unmark_weightless(counts: Array, messages: Messages) -> None:
    learnt = [_is_learnt(message) for message in messages if message["role"] == "assistant"]
    if all(learnt):
        return
    spans = np.flatnonzero(np.diff(counts, prepend=False, append=False)).reshape(-1, 2)
    if len(spans) != len(learnt):
        raise _BadLine('the chat template does not mark each turn once, as "weight" needs.')
    for (first, end), stays in zip(spans, learnt, strict=True):
        counts[first:end] = stays


def _fit(row: Array, max_length: int | None, context: int | None) -> Array:
    kept = row[:, :max_length]
    if context is not None and kept.shape[1] > context:
        raise _BadLine(
            f"it has {row.shape[1]} tokens, and the model takes {context}. Cut it with max_length=."
        )
    if (kept[1, 1:] == IGNORED).all():
        raise _BadLine(f"none of its first {kept.shape[1]} tokens is the assistant's.")
    return kept


def _pad(rows: list[Array], padding: int) -> dict[str, Array]:
    shape = (len(rows), max(row.shape[1] for row in rows))
    ids, labels = np.full(shape, padding, np.int64), np.full(shape, IGNORED, np.int64)
    mask = np.zeros(shape, np.int64)
    for index, row in enumerate(rows):
        used = (index, slice(row.shape[1]))
        ids[used], labels[used], mask[used] = row[0], row[1], 1
    return {"input_ids": ids, "labels": labels, "attention_mask": mask}
