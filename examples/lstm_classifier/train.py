#!/usr/bin/env python3
"""Train an LSTM to tell where a line of text comes from, and score it on held-out lines.

With several files, a line's class is its file. One file must be a play, in which each speech
follows a line "NAME:", and the class is the speaker. Without any, it is the folder of Sortie's own
sources that the line is in. Flags after -- go to `sortie run`.
"""

import argparse
import array
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CLASSES, VOCABULARY, LONGEST, BATCH = 12, 30_000, 200, 256  # as in job.pbtxt
FOLDERS = ("benchmarks", "carrier", "cli", "docs", "graph", "interceptors", "runtime", "tests")
FEWEST_WORDS = 4
BLOCK = 10  # neighbouring lines are alike, so they are held out together
HELD_OUT_EVERY = 10

Line = tuple[str, ...]
Rows = list[tuple[int, Line]]


def lines_of(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise OSError(None, "it is not UTF-8 text. Save it as UTF-8", str(path)) from None


def lines_by_class(files: list[Path]) -> dict[str, list[str]]:
    if len(files) > 1:
        return {str(path): lines_of(path) for path in files}
    classes = defaultdict(list)
    if files:
        speaker = None
        for line in ["", *lines_of(files[0])]:
            if not line.strip():
                speaker = None
            elif speaker:
                classes[speaker].append(line)
            elif line.rstrip().endswith(":"):
                speaker = line.strip()[:-1]
        return classes
    for folder in FOLDERS:
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".cc", ".h", ".cu", ".py", ".md"):
                classes[folder] += lines_of(path)
    return classes


def split_rows(classes: dict[str, list[str]]) -> tuple[list[str], Rows, Rows]:
    """The largest classes' names, their rows to train on, and other rows to hold out."""
    names = sorted(classes, key=lambda name: -len(classes[name]))[:CLASSES]
    train: Rows = []
    held_out: Rows = []
    seen = set()
    for label, name in enumerate(names):
        for place, text in enumerate(classes[name]):
            line = tuple(re.findall(r"[^\W_]+|\S", text.lower())[:LONGEST])
            if len(line) >= FEWEST_WORDS and line not in seen:
                seen.add(line)
                (held_out if place // BLOCK % HELD_OUT_EVERY == 1 else train).append((label, line))
    return names, train, held_out


def write_rows(folder: Path, train: Rows, held_out: Rows) -> None:
    """Id 0 stands for every rare or unknown word."""
    counts = Counter(word for _, line in train for word in line)
    words = [word for word, count in counts.most_common(VOCABULARY - 1) if count > 1]
    ids = {word: place for place, word in enumerate(words, 1)}
    for name, rows in [("train.csv", train), ("validation.csv", held_out)]:
        numbers = ([label, *(ids.get(word, 0) for word in line)] for label, line in rows)
        (folder / name).write_text("".join(",".join(map(str, row)) + "\n" for row in numbers))


def predict(sortie: str, folder: Path) -> list[int]:
    """Runs the same program without an optimizer, which writes the tensor that it fetches."""
    program = (folder / "job.pbtxt").read_text().partition("\ndata {")[0]
    job = folder / "predict.pbtxt"
    job.write_text(
        f'{program}\nweights: "result/model.safetensors"\n'
        f'data {{ path: "validation.csv" batch_size: {BATCH} }}\n'
    )
    subprocess.run([sortie, "run", job, "--out", folder / "predicted", "--quiet"], check=True)
    raw = (folder / "predicted/outputs.safetensors").read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    begin, end = json.loads(raw[8:start])["logits"]["data_offsets"]
    logits = array.array("f", raw[start + begin : start + end])
    rows = (logits[at : at + CLASSES] for at in range(0, len(logits), CLASSES))
    return [row.index(max(row)) for row in rows]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--dp", type=int, default=2, help="ranks")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="gets a new folder")
    parser.add_argument("--sortie", default="sortie", help="the command")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, run_flags = parser.parse_args(sys.argv[1:cut]), sys.argv[cut + 1 :]
    if args.epochs < 1:
        parser.error(f"--epochs is {args.epochs}, but must be above 0")
    if shutil.which(args.sortie) is None:
        parser.error(f"there is no program {args.sortie}. {HERE / 'run'} builds it")
    try:
        names, train, held_out = split_rows(lines_by_class(args.files))
    except OSError as error:
        parser.error(f"cannot read {error.filename!r}: {error.strerror}")
    if len({label for label, _ in held_out}) < 2 or not train:
        parser.error(f"name a play, or at least two files with {2 * BLOCK} lines or more each")

    args.out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="lstm-", dir=args.out))
    write_rows(folder, train, held_out)
    job = folder / "job.pbtxt"
    steps = args.epochs * -(-len(train) // BATCH)
    job.write_text((HERE / "job.pbtxt").read_text() + f"steps: {steps}\n")
    print(f"{len(train)} lines, and {len(held_out)} held out, of: {', '.join(names)}", flush=True)
    try:
        flags = ["--dp", str(args.dp), "--out", str(folder / "result"), *run_flags]
        subprocess.run([args.sortie, "run", job, *flags], check=True)
        guesses = predict(args.sortie, folder)
    except subprocess.CalledProcessError as error:
        return error.returncode
    labels = [label for label, _ in held_out]
    right = sum(guess == label for guess, label in zip(guesses, labels, strict=True))
    commonest = max(Counter(labels).values())
    print(
        f"Held-out accuracy: {right / len(labels):.1%}. "
        f"Always naming the largest class gives {commonest / len(labels):.1%}."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
