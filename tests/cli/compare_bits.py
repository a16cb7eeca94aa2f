"""Check that two builds give the same bits, for the reference cases on a spread of meshes.

    compare_bits.py OTHER_BUILD BUILD

Bits depend on the CPU and on OpenBLAS, so no record of them could be committed. That of OTHER_BUILD
is kept in its folder. Emulated GPUs are compared too, if both folders have sortie-emulated.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from check_cases import read_metrics

CASES = Path(__file__).resolve().parents[1] / "cases"
LAYOUTS = [
    "",
    "--pp 2 --micro-batches 3",
    "--dp 3 --transport tcp",
    "--mp 2 --micro-batches 2",
    "--sharding 2 --pp 2 --schedule gpipe",
    "--dp 2 --pp 2 --mp 2 --micro-batches 4",
    "--dp 2 --sharding 2 --mp 2 --order mp,sharding,pp,dp",
    "--pp 2 --schedule zb-h1 --micro-batches 4 --recompute",
    "--pp 2 --mp 2 --schedule zb-v --micro-batches 4",
    "--dp 2 --updater remote --servers 2",
]
BINARIES = {
    "sortie": ["--device cpu --threads 1"],
    "sortie-emulated": ["--device cuda", "--device cuda --precision bf16"],
}


def digest_of_run(binary, case, flags):
    """Of all numbers that the run writes. None if the case cannot have that layout."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        command = [binary, "run", case / "job.pbtxt", "--out", out, *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        if done.returncode == 2:
            return None
        if done.returncode != 0:
            sys.exit(f"{binary} failed on {case.name} {flags}:\n{done.stderr}")
        steps = [[step.get(key) for key in ("loss", "grad_norm")] for step in read_metrics(out)]
        digest = hashlib.sha256(json.dumps(steps).encode())
        for path in sorted(out.glob("*.safetensors")):
            digest.update(path.read_bytes())
        return digest.hexdigest()


def record(binary):
    return {
        f"{job.parent.name} {device} {layout}": digest_of_run(
            binary, job.parent, f"{device} {layout}"
        )
        for job in sorted(CASES.glob("*/job.pbtxt"))
        for index, device in enumerate(BINARIES[binary.name])
        for layout in LAYOUTS[:: 1 + 4 * index]
    }


def kept_record(binary):
    path = binary.with_suffix(".bits.json")
    if not path.exists() or path.stat().st_mtime < binary.stat().st_mtime:
        path.write_text(json.dumps(record(binary), indent=1))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("other", type=Path)
    parser.add_argument("build", type=Path)
    args = parser.parse_args()
    differing = 0
    for name in BINARIES:
        other, own = (folder.resolve() / name for folder in (args.other, args.build))
        if name != "sortie" and not (other.exists() and own.exists()):
            continue
        expected, found = kept_record(other), record(own)
        for run in found:
            if found[run] != expected[run]:
                differing += 1
                print(f"differs: {name} {run}")
        same = sum(digest is not None and digest == expected[run] for run, digest in found.items())
        print(f"{name}: {same} runs have the same bits")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
