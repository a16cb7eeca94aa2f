import os
import shutil
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "packages")


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """A folder that goes away afterwards, as builds are large."""
    folder = tmp_path_factory.mktemp("packages")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path: Path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_configure():
    # Nothing may lead back to the checkout.
    for name in ("PYTHONPATH", "SORTIE_PYTHON"):
        os.environ.pop(name, None)
