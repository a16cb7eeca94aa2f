"""Run clang-tidy on source files, several in each run.

    tidy.py BUILD_FOLDER FILE.cc...

Nearly all of clang-tidy's time goes to the libraries' headers, so neighbouring files are joined
and share that cost. Files whose inputs have not changed since they passed are skipped.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

MOST_FILES = 12
# What a line that starts in the first column declares. A miss only costs time: see check().
DECLARED = re.compile(r"^(?!TEST|namespace|using \w+::)[A-Za-z\[][^(={;]*?(\w+) ?[(={;]", re.M)
TYPES = re.compile(r"^(?:class|struct|enum class) (\w+)", re.M)
# Files that pass alone may fail these when joined.
CAUSED_BY_JOINING = re.compile("clang-diagnostic-|redundant-decl|unused-using|exception-escape")
# These files include themselves once for each instruction set.
STANDS_ALONE = "HWY_TARGET_INCLUDE"


@dataclass
class Batch:
    flags: list[str]
    files: list[Path] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def compile_flags(build: Path) -> dict[Path, list[str]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"]).resolve()] = [*words[1 : words.index("-o")], "-Wno-error"]
    return flags


def make_batches(build: Path, files: list[Path]) -> list[Batch]:
    known = compile_flags(build)
    batches: dict[tuple[str, ...], list[Batch]] = {}
    for file in files:
        # A file that this configuration leaves out borrows the flags of its nearest neighbour.
        flags = known[max(known, key=lambda other: len(os.path.commonpath([file, other])))]
        text = file.read_text()
        names = {*DECLARED.findall(text), *TYPES.findall(text)}
        alike = batches.setdefault((str(file),) if STANDS_ALONE in text else tuple(flags), [])
        fitting = (b for b in alike if len(b.files) < MOST_FILES and not b.names & names)
        batch = next(fitting, None)
        if batch is None:
            batch = Batch(flags)
            alike.append(batch)
        batch.files.append(file)
        batch.names |= names
    return [batch for alike in batches.values() for batch in alike]


def join(files: list[Path]) -> tuple[str, list[str]]:
    """The files as one text, and where each of its lines came from."""
    lines, places = [], []
    included: set[str] = set()
    for file in files:
        own = file.read_text().splitlines()
        lines += ["" if line in included else line for line in own]
        places += [f"{file}:{number}" for number in range(1, len(own) + 1)]
        included |= {line for line in own if line.startswith("#include")}
    return "\n".join(lines) + "\n", places


def checksum(paths: list[str], flags: list[str]) -> str:
    digest = hashlib.sha256(shlex.join(flags).encode())
    for path in map(Path, paths):
        digest.update(path.read_bytes() if path.exists() else b"missing")
    return digest.hexdigest()


def check(folder: Path, files: list[Path], flags: list[str]) -> str:
    """The findings, or nothing."""
    stem = folder / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    source, record, depends = (stem.with_suffix(suffix) for suffix in (".cc", ".json", ".d"))
    text, places = join(files)
    source.write_text(text)
    if record.exists():
        passed = json.loads(record.read_text())
        if checksum(passed["inputs"], flags) == passed["checksum"]:
            return ""

    command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy"]
    command += [str(source if len(files) > 1 else files[0]), "--", *flags, f"-Wp,-MD,{depends}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False)
    if done.returncode == 0:
        inputs = shlex.split(depends.read_text().replace("\\\n", " "))[1:]
        inputs += [".clang-tidy", str(shutil.which("clang-tidy"))]
        record.write_text(json.dumps({"inputs": inputs, "checksum": checksum(inputs, flags)}))
        return ""
    if len(files) > 1 and CAUSED_BY_JOINING.search(done.stdout):
        half = len(files) // 2
        return check(folder, files[:half], flags) + check(folder, files[half:], flags)
    place = re.escape(str(source)) + r":(\d+)"
    findings = re.sub(place, lambda found: places[int(found[1]) - 1], done.stdout)
    return findings or done.stderr or f"clang-tidy ended with {done.returncode} on {files[0]}\n"


def main() -> int:
    build, *files = (Path(word).resolve() for word in sys.argv[1:])
    folder = build / "tidy"
    folder.mkdir(exist_ok=True)
    failed = False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        batches = make_batches(build, files)
        for findings in pool.map(lambda batch: check(folder, batch.files, batch.flags), batches):
            print(findings, end="", flush=True)
            failed |= bool(findings)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
