import shutil
from collections import Counter

import pytest

from devkit.storage import File


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def frames(labelled_folder, tmp_path):
    """The synthetic labelled frames, for tests to change."""
    return shutil.copytree(labelled_folder, tmp_path / "frames")


@pytest.fixture
def reads(monkeypatch):
    """Counts the frame files that are read, by kind, such as `label.png`."""
    counts, read = Counter(), File.read

    def counted(file, *limit):
        if file.path.count("_") > 2 and "bus" not in file.path:
            name = file.path.rpartition("/")[2]
            counts[f"{name.split('_')[1]}.{name.rpartition('.')[2]}"] += 1
        return read(file, *limit)

    monkeypatch.setattr(File, "read", counted)
    return counts
