"""Learns word vectors from a text, and prints the nearest neighbours of some words.

Without a FILE, the text is Sortie's own manual and sources. Flags after `--` go to `sortie run`,
as in `-- --updater remote --servers 1`.
"""

import argparse
import heapq
import json
import math
import operator
import random
import re
import shutil
import subprocess
import sys
import tempfile
from array import array
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

# As in job.pbtxt.
MOST_WORDS = 50_000
CANDIDATES = 8

MOST_LETTERS = 16 << 20
LEAST_WORDS = 1000
LEAST_COUNT = 5
WINDOW = 4
COMMON = 1e-3  # a word with a larger share of the text is often skipped
NOISE_WORDS = 999_983  # a prime, so that candidates come in ever new company
NEIGHBOURS = 6


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def read_text(path: Path | None) -> str:
    if path is None:
        patterns = [
            "docs/*.md",
            *(f"{room}/**/*.[ch]*" for room in ("graph", "runtime", "carrier")),
        ]
        files = sorted(file for pattern in patterns for file in ROOT.glob(pattern))
        return "\n".join(file.read_text(encoding="utf-8") for file in files)
    with path.open(encoding="utf-8-sig") as stream:
        text = stream.read(MOST_LETTERS)
        if stream.read(1):
            say(f"Using only the first {MOST_LETTERS} letters")
    return text


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+(?:'[^\W\d_]+)*", text.lower().replace("\u2019", "'"))


class Sampler:
    """Draws examples as Mikolov et al. do, with fewer common words and more near neighbours."""

    def __init__(self, counts: list[int]) -> None:
        self.random = random.Random(0)
        total = sum(counts)
        self.kept = [math.sqrt(COMMON * total / count) for count in counts]
        weights = [count**0.75 for count in counts]
        self.noise = array("i", self.random.choices(range(len(counts)), weights, k=NOISE_WORDS))

    def pairs(self, ids: list[int], wanted: int) -> tuple["array[int]", "array[int]"]:
        """Goes over all of the text, as often as it takes to have `wanted` pairs."""
        words, neighbours = array("i"), array("i")
        while len(words) < wanted:
            kept = array("i", (word for word in ids if self.random.random() < self.kept[word]))
            for distance in range(1, WINDOW + 1):
                left, right = kept[:-distance:distance], kept[distance::distance]
                words += left + right
                neighbours += right + left
        return words, neighbours

    def write(self, path: Path, ids: list[int], wanted: int) -> int:
        words, neighbours = self.pairs(ids, wanted)
        size, start = len(words) * CANDIDATES, self.random.randrange(NOISE_WORDS)
        candidates = (self.noise * (size // NOISE_WORDS + 2))[start : start + size]
        candidates[::CANDIDATES] = neighbours
        columns = {
            "neighbour": (array("q", [0]) * len(words), [len(words)]),
            "word": (words, [len(words), 1]),
            "candidates": (candidates, [len(words), CANDIDATES]),
        }
        write_safetensors(path, columns)
        return len(words)


def write_safetensors(path: Path, columns: dict[str, tuple["array[int]", list[int]]]) -> None:
    header, end = {}, 0
    for name, (values, shape) in columns.items():
        begin, end = end, end + len(values) * values.itemsize
        dtype = f"I{8 * values.itemsize}"
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for values, _ in columns.values():
            values.tofile(file)


def read_unit_vectors(path: Path, count: int) -> list[list[float]]:
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))["vectors"]
        file.seek(entry["data_offsets"][0], 1)
        rows = [array("f", file.read(4 * entry["shape"][1])) for _ in range(count)]
    lengths = [math.hypot(*row) for row in rows]
    return [[x / length for x in row] for row, length in zip(rows, lengths, strict=True)]


def print_neighbours(asked: list[str], ids: dict[str, int], vectors: list[list[float]]) -> None:
    for word in asked:
        if word not in ids:
            print(f"{word}: (not in the vocabulary)")
            continue
        own = vectors[ids[word]]
        cosines = (
            (sum(map(operator.mul, own, vectors[i])), w) for w, i in ids.items() if w != word
        )
        print(f"{word}: {', '.join(other for _, other in heapq.nlargest(NEIGHBOURS, cosines))}")


def make_folder(out: Path | None) -> Path:
    if out is None:
        (ROOT / "out").mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="word2vec-", dir=ROOT / "out"))
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty. Name a new folder.")
    return out


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="any plain text")
    parser.add_argument("--near", metavar="WORD,...", help="the words whose neighbours to print")
    parser.add_argument("--pairs", type=int, default=3_000_000, help="the fewest to train on")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder under out/")
    parser.add_argument("--sortie", type=Path, default=ROOT / "build/sortie", help="the binary")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, run_flags = parser.parse_args(sys.argv[1:cut]), sys.argv[cut + 1 :]
    if args.pairs < 1:
        parser.error(f"--pairs is {args.pairs}, but must be above 0.")
    if shutil.which(args.sortie) is None:
        parser.error(f"there is no program {args.sortie}. {HERE / 'run'} builds it.")

    try:
        words = split_words(read_text(args.file))
        counts = {w: n for w, n in Counter(words).most_common(MOST_WORDS) if n >= LEAST_COUNT}
        if sum(counts.values()) < LEAST_WORDS:
            parser.error(
                f"{args.file} has {len(words)} words, and {sum(counts.values())} without those "
                f"that occur under {LEAST_COUNT} times. Name a text with at least {LEAST_WORDS}."
            )
        folder = make_folder(args.out)
    except OSError as error:
        parser.error(str(error))
    except UnicodeDecodeError:
        parser.error(f"{args.file} is not UTF-8 text. Save it as UTF-8.")

    ids = {word: row for row, word in enumerate(counts)}
    text = [ids[word] for word in words if word in ids]
    pairs = Sampler(list(counts.values())).write(folder / "pairs.safetensors", text, args.pairs)
    (folder / "vocabulary.txt").write_text("".join(f"{word}\n" for word in ids), encoding="utf-8")
    job = shutil.copy(HERE / "job.pbtxt", folder)

    chance = math.log(CANDIDATES)
    say(f"Training on {pairs} pairs of {len(ids)} words. Guessing has a loss of {chance:.2f}.")
    command = [args.sortie, "run", job, "--out", folder / "result", *run_flags]
    if status := subprocess.run(command, check=False).returncode:
        return status

    say(f'Row i of the tensor "vectors" is line i of {folder / "vocabulary.txt"}. Nearest words:')
    frequent = list(ids)[len(ids) // 50 : len(ids) // 8] or list(ids)
    asked = split_words(args.near) if args.near else frequent[:: math.ceil(len(frequent) / 12)]
    print_neighbours(asked, ids, read_unit_vectors(folder / "result/model.safetensors", len(ids)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
