import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sortie._errors import InputError
from sortie._files import PathLike

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # UTF-16 has zeros; surrogates stand for bad bytes


class BadLine(Exception):
    """Why a line cannot be used. Whoever catches it knows the file and the number."""


def input_files(files: PathLike | Sequence[PathLike], out: PathLike) -> list[Path]:
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else list(map(Path, files))
    if not paths:
        raise InputError("name at least one file to read.")
    for path in paths:
        if os.path.exists(path) and os.path.exists(out) and path.samefile(out):
            raise InputError(f"{out} is one of the files to read. Write to another.")
    return paths


def lines_of(path: Path) -> Iterator[str]:
    """Without a byte order mark, and with a line feed for any line end."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if found := _NOT_TEXT.search(line):
                    raise InputError(
                        f"{path}:{number}: this is not UTF-8 text: column {found.end()} has the "
                        f"byte 0x{ord(found[0]) & 0xFF:02x}. Save it as UTF-8, and uncompressed."
                    )
                yield line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def parse_json(line: str) -> Any:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise BadLine(
            f"not JSON at column {error.colno}: {error.msg}. Put each record on one line."
        ) from None
    except UnicodeEncodeError:
        raise BadLine("it has half of a surrogate pair, which is no character.") from None
    except (RecursionError, ValueError) as error:
        raise BadLine(f"cannot read its JSON: {error}.") from None
    return record
