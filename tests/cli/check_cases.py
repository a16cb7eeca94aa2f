"""Run reference cases through sortie and compare with their expected values.

    check_cases.py build/sortie tests/cases/mlp tests/cases/tied -- --pp 2 --mp 2

Flags after -- go to `sortie run`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tensor_files import read_tensors

RELATIVE, ABSOLUTE = 1e-4, 2e-5


class Mismatch(Exception):
    """The run failed, or its result is not the expected one."""


def read_metrics(out: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def read_named(path: Path) -> dict[str, np.ndarray]:
    return {name.removeprefix("transformer."): value for name, value in read_tensors(path).items()}


def compare(what: str, got: ArrayLike, want: ArrayLike) -> None:
    got, want = np.ravel(got), np.ravel(want)
    if len(got) != len(want):
        raise Mismatch(f"{what}: {len(got)} values, expected {len(want)}")
    if want.dtype.kind == "f":
        same = np.isclose(got.astype(float), want.astype(float), RELATIVE, ABSOLUTE)
    else:
        same = got == want
    if not same.all():
        i = same.argmin()
        raise Mismatch(f"{what}[{i}] is {got[i]}, expected {want[i]}")


def compare_output(case: Path, out: Path) -> None:
    expected = json.loads((case / "expected.json").read_text())
    if "loss" in expected:
        steps = read_metrics(out)
        compare("step", [step["step"] for step in steps], range(1, len(expected["loss"]) + 1))
        for key in ("loss", "grad_norm"):
            compare(key, [step[key] for step in steps], expected[key])
    got = read_named(out / expected["tensors"])
    for name, want in read_named(case / "expected.safetensors").items():
        if name not in got or (got[name].dtype, got[name].shape) != (want.dtype, want.shape):
            raise Mismatch(
                f"{expected['tensors']} has no {want.dtype} {name} of shape {want.shape}"
            )
        compare(name, got[name], want)


def check_run(sortie: Path, case: Path, flags: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as out:
        command = [sortie, "run", case / "job.pbtxt", "--out", out, *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if done.returncode != 0:
            raise Mismatch(f"exit {done.returncode}: {done.stderr[-2000:]}")
        compare_output(case, Path(out))


def main() -> int:
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sortie", type=Path)
    parser.add_argument("cases", type=Path, nargs="+")
    args = parser.parse_args(sys.argv[1:cut])
    failed = 0
    for case in args.cases:
        try:
            check_run(args.sortie.resolve(), case, sys.argv[cut + 1 :])
        except (Mismatch, OSError, KeyError, ValueError, subprocess.TimeoutExpired) as error:
            failed += 1
            print(f"{case.name}: {type(error).__name__}: {error}")
    print(f"{len(args.cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
