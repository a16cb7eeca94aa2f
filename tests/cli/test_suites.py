"""A suite that cannot get what it needs fails, and does not pass with a notice."""

import shutil
from pathlib import Path

from harness import ROOT, sortie


def test_the_models_suite_fails_without_its_packages(tmp_path: Path):
    for name in ("scripts/test-models", "scripts/setup.sh", "tests/models/requirements.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    # It makes an environment whose pip fails.
    python = tmp_path / "python3"
    python.write_text('#!/bin/sh\nmkdir -p "$4/bin" && ln -s /bin/false "$4/bin/pip"\n')
    python.chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SORTIE_PEER_PYTHON": ""}
    sortie(binary=tmp_path / "scripts/test-models", env=env).expect(1, "cannot install")
