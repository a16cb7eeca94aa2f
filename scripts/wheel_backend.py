"""The build backend: scikit-build-core's, with auditwheel run on each wheel.

auditwheel copies in the libraries that the wheel links, under names of their own, so that they
cannot be mistaken for those of PyTorch or NumPy.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, list[str] | str] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    tools = ["auditwheel>=6.8", "patchelf>=0.17"]
    return [*build.get_requires_for_build_wheel(config_settings), *tools]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    if importlib.util.find_spec("auditwheel") is None:  # as with --no-build-isolation
        print("Without auditwheel, this wheel uses the system's libraries.", file=sys.stderr)
        return build.build_wheel(wheel_directory, config_settings, metadata_directory)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, build.build_wheel(scratch, config_settings, metadata_directory))
        folder = Path(scratch, "repaired")
        repair = ["auditwheel", "repair", "--wheel-dir", str(folder), str(plain)]
        subprocess.run([sys.executable, "-m", *repair], check=True)
        (wheel,) = folder.iterdir()
        Path(wheel_directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel, wheel_directory)
        return wheel.name
