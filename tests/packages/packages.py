"""What the tests of the installed forms share."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from check_cases import compare_output
from harness import BUILD, CASES, sortie

CACHE = dict(re.findall(r"^([\w.-]+):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M))
VERSION = CACHE["CMAKE_PROJECT_VERSION"]
BUILD_DEADLINE_S = 3600  # enough to compile everything without a cache


def run(*command: object, env: dict | None = None, succeeds: bool = True, **options) -> str:
    """A tool's standard output and error."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=BUILD_DEADLINE_S,
        **options,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-20000:]
    return done.stdout


def check_two_ranks(binary: Path, env: dict | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        case = shutil.copytree(CASES / "gpt2", Path(folder, "gpt2"))
        flags = ["--pp", 2, "--transport", "tcp", "--device", "cpu", "--out", "out"]
        sortie("run", case / "job.pbtxt", *flags, binary=binary, env=env, cwd=folder).expect(0)
        compare_output(case, Path(folder, "out"))
    assert sortie("--version", binary=binary).expect(0).stdout == f"sortie {VERSION}\n"
