import json
import shutil

import pytest

import tasnir_a2d2 as ta
from tests.devkit.drive.made import SCENE, START


@pytest.fixture(scope="session")
def truth(drive_truth):
    return drive_truth


@pytest.fixture(scope="session")
def drive(drive_folder):
    return ta.open(drive_folder).drive()


@pytest.fixture(scope="session")
def packed_drive(drive_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("drive-pack") / "pack"
    ta.convert(ta.open(drive_folder).resized(width=120, height=76), out, to="hdf5", workers=1)
    return ta.open(out).drive()


@pytest.fixture(params=["drive", "packed_drive"])
def any_drive(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def copy_without(drive_folder, tmp_path):
    """A copy of the drive that lacks the files with these patterns."""

    def copy(*patterns):
        ignore = shutil.ignore_patterns(*patterns)
        return shutil.copytree(drive_folder, tmp_path / "drive", ignore=ignore)

    return copy


@pytest.fixture
def with_bus(tmp_path):
    """A drive of one frame at `START`, with a bus file of these bytes or JSON values."""

    def make(content):
        folder, stamp = tmp_path / "made", SCENE.replace("_", "")
        folder.mkdir(exist_ok=True)
        info = json.dumps({"cam_tstamp": START})
        (folder / f"{stamp}_camera_frontcenter_000000001.json").write_text(info)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / f"{stamp}_bus_signals.json").write_bytes(content)
        return ta.open(folder).drive()

    return make
