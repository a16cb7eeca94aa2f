"""Run clang-tidy on the folders of some source files.

    tidy.py BUILD_FOLDER FILE.cc...

Nearly all of clang-tidy's time goes to the libraries' headers, so it checks together the files
that the build compiles as one. Those whose inputs have not changed since they passed are skipped.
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
from pathlib import Path
from typing import NamedTuple


class Unit(NamedTuple):
    files: tuple[Path, ...]
    flags: tuple[str, ...]


def compiled_units(build: Path) -> dict[Path, Unit]:
    """By each of their files."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, words = Path(entry["file"]), shlex.split(entry["command"])
        files = [source]
        if source.is_relative_to(build / "joined"):
            files = [Path(name) for name in re.findall('"(.*)"', source.read_text())]
        flags = (*words[1 : words.index("-o")], "-Wno-error", "-Wno-unknown-warning-option")
        unit = Unit(tuple(file.resolve() for file in files), flags)
        units.update(dict.fromkeys(unit.files, unit))
    return units


def unit_of(file: Path, units: dict[Path, Unit]) -> Unit:
    if file in units:
        return units[file]
    # This configuration leaves the file out, so it borrows the flags of its nearest neighbour.
    compiled = (other for other in units if other.suffix == file.suffix)
    nearest = max(compiled, key=lambda other: len(os.path.commonpath([file, other])))
    return Unit((file,), units[nearest].flags)


def join(files: tuple[Path, ...]) -> tuple[str, list[str]]:
    """The files as one text, as some checks skip what is included; and where each line is from."""
    lines, places = [], []
    stated: set[str] = set()
    for file in files:
        own = file.read_text().splitlines()
        lines += ["" if line in stated else line for line in own]
        places += [f"{file}:{number}" for number in range(1, len(own) + 1)]
        stated |= {line for line in own if re.match(r"#include|using [\w:]+;", line)}
    return "\n".join(lines) + "\n", places


def checksum(paths: list[str], flags: tuple[str, ...]) -> str:
    digest = hashlib.sha256(shlex.join(flags).encode())
    for path in map(Path, paths):
        digest.update(path.read_bytes() if path.exists() else b"missing")
    return digest.hexdigest()


def check(folder: Path, unit: Unit) -> str:
    """The findings, or nothing."""
    stem = folder / hashlib.sha256(repr(unit.files).encode()).hexdigest()[:16]
    source, record, depends = (stem.with_suffix(suffix) for suffix in (".cc", ".json", ".d"))
    text, places = join(unit.files)
    source.write_text(text)
    if record.exists():
        passed = json.loads(record.read_text())
        if checksum(passed["inputs"], unit.flags) == passed["checksum"]:
            return ""

    command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy"]
    command += [str(source if len(unit.files) > 1 else unit.files[0])]
    command += ["--", *unit.flags, f"-Wp,-MD,{depends}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False)
    if done.returncode == 0:
        inputs = shlex.split(depends.read_text().replace("\\\n", " "))[1:]
        inputs += [".clang-tidy", str(shutil.which("clang-tidy"))]
        record.write_text(json.dumps({"inputs": inputs, "checksum": checksum(inputs, unit.flags)}))
        return ""
    place = re.escape(str(source)) + r":(\d+)"
    findings = re.sub(place, lambda found: places[int(found[1]) - 1], done.stdout)
    return findings or done.stderr or f"clang-tidy ended with {done.returncode} on {source}\n"


def main() -> int:
    build, *files = (Path(word).resolve() for word in sys.argv[1:])
    folder = build / "tidy"
    folder.mkdir(exist_ok=True)
    compiled = compiled_units(build)
    units = {unit_of(file, compiled) for file in files}
    failed = False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        longest_first = sorted(units, key=lambda unit: (-len(unit.files), unit.files))
        for findings in pool.map(lambda unit: check(folder, unit), longest_first):
            print(findings, end="", flush=True)
            failed |= bool(findings)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
