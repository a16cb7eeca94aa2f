"""Run reference cases through sortie and compare with their expected values.

    check_cases.py build/sortie tests/cases/mlp tests/cases/tied -- --pp 2 --mp 2

Flags after -- go to `sortie run`. Only the standard library is used, as scripts/gpu-check needs.
"""

import argparse
import json
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

RELATIVE, ABSOLUTE = 1e-4, 2e-5
STRUCT_CODES = {"F32": "f", "I64": "q", "BOOL": "?"}


class Mismatch(Exception):
    """The run failed, or its result is not the expected one."""


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    values: list[float]


def read_metrics(out: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def read_named(path: Path) -> dict[str, Tensor]:
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        items = struct.iter_unpack(
            "<" + STRUCT_CODES[entry["dtype"]], raw[start + begin : start + end]
        )
        values = [value for (value,) in items]
        tensors[name.removeprefix("transformer.")] = Tensor(entry["dtype"], entry["shape"], values)
    return tensors


def compare(what: str, got: Sequence[float | None], want: Sequence[float]) -> None:
    if len(got) != len(want):
        raise Mismatch(f"{what}: {len(got)} values, expected {len(want)}")
    for i, (value, wanted) in enumerate(zip(got, want, strict=True)):
        slack = ABSOLUTE + RELATIVE * abs(wanted) if isinstance(wanted, float) else 0
        if value is None or not abs(value - wanted) <= slack:
            raise Mismatch(f"{what}[{i}] is {value}, expected {wanted}")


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
        compare(name, got[name].values, want.values)


def check_run(sortie: Path, case: Path, flags: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as out:
        command: list[str | Path] = [sortie, "run", case / "job.pbtxt", "--out", out, *flags]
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
