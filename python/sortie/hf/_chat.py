"""Conversations in JSON Lines to training data in which only the assistant's turns count."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sortie._arrays import Array
from sortie._errors import InputError
from sortie._files import PathLike, replacing
from sortie.hf._conversation import EXAMPLE, Conversation, parse
from sortie.hf._hub import context_of, end_tokens_of, tokenizer_of
from sortie.hf._labels import Labelled, label
from sortie.hf._lines import BadLine, input_files, lines_of
from sortie.hf._template import Template

IGNORED = -100
_NOTE = "sortie.chat"  # carrier/job/companions.h describes it
_MOST_NAMED = 10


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
        template: A Jinja chat template, instead of the model's own. A model that is trained on
            the file is saved with it.

    Raises:
        InputError: It names the bad lines, and nothing is written.
    """
    paths = input_files(jsonl, out)
    tokenizer, folder = tokenizer_of(model)
    if template is None and not tokenizer.chat_template:
        raise InputError(f"{model} has no chat template. Use an instruct model, or give template=.")
    if max_length is not None and max_length < 2:
        raise InputError(f"max_length must be at least 2, not {max_length}.")
    context = context_of(folder)
    templates = _Templates(tokenizer, template, end_tokens_of(tokenizer, folder))

    rows: list[Array] = []
    end_tokens: set[int] = set()
    faults: list[str] = []
    cut: list[str] = []
    for path in paths:
        for number, line in enumerate(lines_of(path), 1):
            if not line.strip():
                continue
            try:
                conversation = parse(line)
                labelled = label(templates.for_(conversation), conversation)
                rows.append(_fit(labelled, max_length, context))
                end_tokens |= labelled.end_tokens
                if rows[-1].shape[1] < len(labelled.ids):
                    cut.append(f"{path}:{number}")
            except BadLine as fault:
                faults.append(f"{path}:{number}: {fault}")
    if faults:
        raise InputError(_some(faults, "\n"))
    if not rows:
        raise InputError(f"{paths[0]} has no conversation. Each line is {EXAMPLE}.")
    if cut:
        warnings.warn(f"cut to {max_length} tokens: {_some(cut, ', ')}", stacklevel=2)
    note = json.dumps({"templates": templates.sources, "end_tokens": sorted(end_tokens)})
    with replacing(Path(out)) as file:
        file.write(safetensors.numpy.save(_pad(rows, tokenizer), {_NOTE: note}))
    return Path(out)


class _Templates:
    """A model may have several, such as one for conversations with tools."""

    def __init__(self, tokenizer: Any, given: str | None, end_tokens: set[int]) -> None:
        own = tokenizer.chat_template if given is None else tokenizer.get_chat_template(given)
        self.sources: dict[str, str] = own if isinstance(own, dict) else {"default": own}
        self._tokenizer = tokenizer
        self._given = given
        self._end_tokens = end_tokens
        self._tried: dict[str, Template] = {}

    def for_(self, conversation: Conversation) -> Template:
        try:
            source = self._tokenizer.get_chat_template(self._given, conversation.tools)
        except ValueError:
            names = ", ".join(self.sources)
            raise BadLine(
                f"no chat template is the default. Give template= one of {names}."
            ) from None
        if source not in self._tried:
            opening = conversation.opening()
            self._tried[source] = Template(self._tokenizer, source, opening, self._end_tokens)
        return self._tried[source]


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else []
    return separator.join(items[:_MOST_NAMED] + more)


def _fit(labelled: Labelled, max_length: int | None, context: int | None) -> Array:
    """The ids, and under them the labels."""
    ids = labelled.ids
    row = np.array([ids, np.where(labelled.counts, ids, IGNORED)], np.int32)[:, :max_length]
    if context is not None and row.shape[1] > context:
        raise BadLine(
            f"it has {len(ids)} tokens, and the model takes {context}. Cut it with max_length=."
        )
    if (row[1, 1:] == IGNORED).all():
        raise BadLine(f"none of its first {row.shape[1]} tokens is the assistant's.")
    return row


def _pad(rows: list[Array], tokenizer: Any) -> dict[str, Array]:
    # A pad token is often added to the tokenizer alone. The model has every id up to the data's.
    highest = max(row[0].max() for row in rows)
    usual = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    padding = next(id_ for id_ in usual if id_ is not None and id_ <= highest)
    shape = (len(rows), max(row.shape[1] for row in rows))
    ids, labels = np.full(shape, padding, np.int64), np.full(shape, IGNORED, np.int64)
    mask = np.zeros(shape, np.int64)
    for index, row in enumerate(rows):
        used = (index, slice(row.shape[1]))
        ids[used], labels[used], mask[used] = row[0], row[1], 1
    return {"input_ids": ids, "labels": labels, "attention_mask": mask}
