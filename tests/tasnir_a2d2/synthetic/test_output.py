"""What the writers do to a folder, and what they refuse."""

from functools import partial

import pytest

from devkit.errors import DataError, MissingError, RequestError
from tasnir_a2d2 import synthetic
from tests.tasnir_a2d2.export.outputs import contents

drive = partial(synthetic.write_drive, seconds=0.03, scale=0.02, lidar_density=0.01)
labelled = partial(synthetic.write_labelled, frames=1, scale=0.02, lidar_density=0.01)
offroad = partial(synthetic.write_offroad, frames=(1, 0, 0), size=(16, 8))


def test_a_rerun_replaces_its_own_files_and_no_others(tmp_path):
    fresh, used = tmp_path / "fresh", tmp_path / "used"
    drive(fresh)
    drive(used, seconds=0.1, seed=2)
    other_world = contents(used, "*.png")
    (used / "camera_lidar" / "notes.md").write_text("mine")
    drive(used)
    assert (used / "camera_lidar" / "notes.md").read_text() == "mine"
    assert contents(used, "2018*") == contents(fresh, "2018*")
    assert all(other_world[name] != png for name, png in contents(fresh, "*.png").items())


def test_both_parts_share_a_folder_at_one_scale(tmp_path):
    first, second = labelled(tmp_path), drive(tmp_path)
    assert [*synthetic.load_truth(tmp_path, "labelled").frames] == [*first.frames]
    assert [*synthetic.load_truth(tmp_path).frames] == [*second.frames]
    with pytest.raises(RequestError, match="another scale"):
        drive(tmp_path, scale=0.03)
    with pytest.raises(RequestError, match="not known"):
        first.world_from_vehicle(0)


@pytest.mark.parametrize("write", [drive, labelled, offroad])
def test_a_folder_with_other_data_is_left_alone(tmp_path, write):
    (tmp_path / "cams_lidars.json").write_text("real")
    with pytest.raises(RequestError, match="not synthetic"):
        write(tmp_path)
    assert [*contents(tmp_path).values()] == [b"real"]
    with pytest.raises(DataError):
        write(tmp_path / "cams_lidars.json")


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0},
        {"seconds": -1},
        {"seed": -1},
        {"cameras": ["top"]},
        {"cameras": "side_left"},
        {"lidar_density": 0},
        {"lidar_errors": {"side_left": synthetic.Misalignment()}},
    ],
)
def test_a_wrong_call_writes_nothing(tmp_path, options):
    with pytest.raises(RequestError):
        drive(tmp_path, **options)
    with pytest.raises(MissingError, match="no ground truth"):
        synthetic.load_truth(tmp_path)
    assert not [*tmp_path.iterdir()]
