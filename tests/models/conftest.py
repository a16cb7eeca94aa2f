import shutil
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "reference")


@pytest.fixture
def out(tmp_path: Path):
    """An output folder that goes away with the test, as a real model's is large."""
    yield tmp_path / "out"
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
