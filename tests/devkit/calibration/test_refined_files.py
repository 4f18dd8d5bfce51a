"""What a refined cams_lidars.json does to the data that is read with it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.datasets.a2d2.calibration import encode_calibration
from tasnir_a2d2.synthetic import Misalignment, write_drive
from tasnir_a2d2.synthetic.rig import pose
from tests.support import LIDAR_KEY, edit_json, file_of

ERROR = Misalignment((1, -1, 2), (0.05, 0, -0.02))


def refine(data, path, frame):
    """Write the calibration in which a sensor has moved by `ERROR`."""
    step = ta.Transform(pose(ERROR.shift, ERROR.rotation_deg), frame, frame)
    rig = replace(data.rig, mounts={**data.rig.mounts, frame: data.rig.mounts[frame] @ step})
    path.write_text(encode_calibration(rig, data.source.calibration))
    return path


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return write_drive(
        tmp_path_factory.mktemp("askew"), seconds=0.3, stationary=0.3, images=False,
        cameras=["front_center"], lidar_density=0.05, lidar_errors={"front_left": ERROR},
        camera_errors={"front_center": ERROR},
    )  # fmt: skip


@pytest.fixture(scope="module")
def refined(truth, tmp_path_factory):
    """In two steps, so that the second has to keep the first's originals."""
    folder = tmp_path_factory.mktemp("refined")
    first = refine(ta.open(truth.folder), folder / "first.json", "lidar/front_left")
    data = ta.open(truth.folder, calibration=first)
    return refine(data, folder / "second.json", "camera/front_center")


def worst_error(truth, data, key):
    names = ta.open(truth.folder)[0].lidar().sensor_names
    cloud = data[key].lidar()
    true = truth.returns[truth.returns.find(np.array(names)[cloud.sensor_id], cloud.timestamp_us)]
    placed = ta.Transform(truth.world_from_camera(key), "world", cloud.frame).apply(cloud)
    return np.abs(placed.xyz - true.xyz).max()


def test_points_move_to_where_the_camera_truly_sees_them(truth, refined, tmp_path):
    data = ta.open(truth.folder, calibration=refined)
    ta.convert(data, tmp_path / "pack", to="hdf5", workers=1)
    assert not all(frame.has_json for frame in truth.frames.values())
    for key in truth.frames:
        assert worst_error(truth, ta.open(truth.folder), key) > 0.5
        assert worst_error(truth, data, key) < 1e-3
        assert worst_error(truth, ta.open(tmp_path / "pack"), key) < 1e-3
    with pytest.raises(ta.RequestError, match="calibration"):
        ta.convert(ta.open(truth.folder), tmp_path / "pack", to="hdf5", workers=1)


def test_real_boxes_stay_with_their_points_and_the_audit_stays_quiet(real, real_data, tmp_path):
    path = refine(real, tmp_path / "refined.json", "camera/front_center")
    old, new = real[LIDAR_KEY], ta.open(real_data / "a2d2", calibration=path)[LIDAR_KEY]
    assert new.lidar("vehicle").xyz == pytest.approx(old.lidar("vehicle").xyz)
    for before, after in zip(old.boxes("vehicle"), new.boxes("vehicle"), strict=True):
        assert after.corners == pytest.approx(before.corners)
    assert np.linalg.norm(new.boxes()[0].center - old.boxes()[0].center) > 0.1
    assert new.source.audit(new.row, new.lidar(), new.boxes()) == []

    def spoil(content):
        content["original"]["cameras"]["front_center"]["CamMatrix"][0][2] += 9

    edit_json(path, spoil)
    new = ta.open(real_data / "a2d2", calibration=path)[LIDAR_KEY]
    assert new.source.audit(new.row, new.lidar(), [])[0].kind == "calibration"


def test_a_file_of_version_1_gives_the_same_points(truth, refined):
    """Release 0.1 wrote the stored file, which must never be written again."""
    stored = Path(__file__).parent / "stored/version_1.json"
    old, new = (ta.open(truth.folder, calibration=file)[0] for file in (stored, refined))
    np.testing.assert_allclose(old.lidar().xyz, new.lidar().xyz, atol=1e-9)
    assert not np.allclose(old.lidar().xyz, ta.open(truth.folder)[0].lidar().xyz, atol=0.01)


def test_refined_lidars_need_their_names(labelled, labelled_folder, tmp_path):
    key = labelled.select(has="lidar")[0].key
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    for copy in folder.rglob(file_of(folder, key, "camera", ".json").name):
        copy.unlink()
    camera = refine(labelled, tmp_path / "camera.json", f"camera/{labelled[key].camera_name}")
    assert len(ta.open(folder, calibration=camera)[key].lidar())
    lidar = refine(labelled, tmp_path / "lidar.json", "lidar/rear_left")
    with pytest.raises(ta.MissingError, match="no camera JSON tells"):
        ta.open(folder, calibration=lidar)[key].lidar()


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "later release"), ({"lidars": {}}, "not the same")]
)
def test_an_unusable_original_is_refused(truth, refined, tmp_path, change, message):
    content = json.loads(refined.read_text())
    content["original"] |= change
    (path := tmp_path / "edited.json").write_text(json.dumps(content))
    with pytest.raises(ta.DataError, match=message):
        ta.open(truth.folder, calibration=path)
