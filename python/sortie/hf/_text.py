"""Text to a token file in llm.c's format, whose header tells the width of its tokens."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sortie._errors import InputError
from sortie._files import PathLike, replacing
from sortie.hf._documents import documents_of
from sortie.hf._hub import tokenizer_of
from sortie.hf._lines import input_files

_HEADER_WORDS = 256
_MAGIC_AND_VERSION = {"<u2": (20240520, 1), "<u4": (20240801, 7)}
_MOST_TOKENS = 2**31 - 1
_PIECE_LETTERS = 1 << 18
_WORD_END = re.compile(r"(?<=[^\W\d_])(?=\s)")


def tokenize(model: PathLike, text: PathLike | Sequence[PathLike], out: PathLike) -> Path:
    """Writes UTF-8 text files as one token file for `data.path`, and returns its path.

    The tokens are those of the model's tokenizer, with its end token between two documents. A
    document is a file, or in JSON Lines the "text" of a line. `model` is a folder or a name on the
    hub.
    """
    paths = input_files(text, out)
    tokenizer, _ = tokenizer_of(model)
    dtype = "<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4"
    header = np.zeros(_HEADER_WORDS, "<i4")
    count = 0
    with replacing(Path(out)) as file:
        file.write(header.tobytes())
        for ids in _tokens(tokenizer, paths):
            count += len(ids)
            if count > _MOST_TOKENS:
                raise InputError(f"a token file holds {_MOST_TOKENS} tokens. Make several.")
            file.write(np.array(ids, dtype).tobytes())
        header[:3] = (*_MAGIC_AND_VERSION[dtype], count)
        file.seek(0)
        file.write(header.tobytes())
    return Path(out)


def _tokens(tokenizer: Any, paths: list[Path]) -> Iterator[list[int]]:
    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    opening = [id_ for id_ in tokenizer("").input_ids[:1] if id_ == tokenizer.bos_token_id]
    for index, lines in enumerate(lines for path in paths for lines in documents_of(path)):
        if index > 0 and tokenizer.eos_token_id is not None:
            yield [tokenizer.eos_token_id]
        yield opening
        before = ""
        for piece in _pieces(lines):
            # A tokenizer may treat the start of its text apart, so a piece must not be that.
            yield encode(before + piece)[len(encode(before)) :]
            before = piece[-1]


def _pieces(lines: Iterable[str]) -> Iterator[str]:
    """A tokenizer needs many times its text's memory. Pieces end with a word, as its tokens do."""
    held: list[str] = []
    letters = 0
    for line in lines:
        start = 0
        while cut := _WORD_END.search(line, start + max(_PIECE_LETTERS - letters, 1)):
            yield "".join(held) + line[start : cut.start()]
            held, letters, start = [], 0, cut.start()
        held.append(line[start:])
        letters += len(held[-1])
    if letters:
        yield "".join(held)
