import shutil

import pytest

import tasnir_a2d2 as ta


@pytest.fixture
def frames(labelled_folder, tmp_path):
    """The synthetic labelled frames, to damage. Each file is there once."""
    folder = shutil.copytree(labelled_folder, tmp_path / "frames")
    for kind in "camera", "label", "lidar":
        for repeated in folder.glob(f"*_bboxes/*/{kind}"):
            shutil.rmtree(repeated)
    return folder


@pytest.fixture
def drive(drive_folder, tmp_path):
    return shutil.copytree(drive_folder, tmp_path / "drive")


@pytest.fixture(scope="session")
def pairs_folder(tmp_path_factory):
    return ta.synthetic.write_offroad(tmp_path_factory.mktemp("pairs"), frames=(2, 0, 0), seed=5)


@pytest.fixture
def pairs(pairs_folder, tmp_path):
    return shutil.copytree(pairs_folder, tmp_path / "pairs")
