import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def overflow(monkeypatch):
    """Where files go that do not fit in /dev/shm. Its path is short, as a link in a full tmpfs has to be."""
    folder = tempfile.mkdtemp(dir="/var/tmp")
    Path(folder).chmod(0o1777)
    monkeypatch.setenv("ELBOWROOM_OVERFLOW", folder)
    yield Path(folder)
    shutil.rmtree(folder)
