"""The texts in a file, without the syntax that holds them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sortie._errors import InputError
from sortie.hf._lines import BadLine, lines_of, parse_json

_EXAMPLE = '{"text": "..."}'
_RECORDS = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_HEAD_LINES = 64


def documents_of(path: Path) -> Iterator[Iterable[str]]:
    """The lines of each. A file of plain text is one document."""
    if path.suffix.lower() in _TABLES:
        raise InputError(
            f"{path} is a table, whose separators and quotes would be learnt. Write its texts as "
            f"JSON Lines, each as {_EXAMPLE}."
        )
    rest = lines_of(path)
    head = list(itertools.islice(rest, _HEAD_LINES))
    if not head:
        raise InputError(f"{path} is empty.")
    lines = itertools.chain(head, rest)
    if path.suffix.lower() in _RECORDS or _STARTS_AS_JSON.match("".join(head)):
        yield from ([text] for text in _texts(path, lines))
    else:
        yield lines


def _texts(path: Path, lines: Iterable[str]) -> Iterator[str]:
    is_empty = True
    for number, line in enumerate(lines, 1):
        try:
            text = _text_of(line) if line.strip() else ""
        except BadLine as fault:
            raise InputError(f"{path}:{number}: {fault}") from None
        if text:
            is_empty = False
            yield text
    if is_empty:
        raise InputError(f"{path} has no text.")


def _text_of(line: str) -> str:
    record = parse_json(line)
    fields = record if isinstance(record, dict) else {}
    if isinstance(text := fields.get("text"), str):
        return text
    if "messages" in fields:
        raise BadLine("it is a conversation. Use hf.chat_data.")
    found = f"has {', '.join(map(repr, fields)):.80}" if fields else "is no object with fields"
    raise BadLine(f'it {found}, and JSON needs a string as "text". Write each line as {_EXAMPLE}.')
