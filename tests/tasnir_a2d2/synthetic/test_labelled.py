"""The labelled frames, read as the format describes them and checked with OpenCV."""

import json
from functools import cache

import cv2
import numpy as np
import pytest
from PIL import Image

from devkit.core.taxonomy import taxonomy
from tasnir_a2d2.synthetic import load_truth, write_labelled
from tests.support import optical

ROOT = "camera_lidar_semantic"
HERO, FISHEYE = "20180807_145028/front_center/91", "20181107_133258/front_left/400"


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    write_labelled(folder, scale=0.25, seed=3)
    return load_truth(folder)


def file(truth, key, kind, suffix, root=ROOT):
    scene, camera, number = key.split("/")
    name = f"{scene.replace('_', '')}_{kind}_{camera.replace('_', '')}_{int(number):09}{suffix}"
    return truth.folder / root / scene / kind / f"cam_{camera}" / name


@cache
def read_json(path):
    return json.loads(path.read_text())


def calibration(truth, key):
    return read_json(truth.folder / "cams_lidars.json")["cameras"][key.split("/")[1]]


def project(truth, key, xyz, *, raw):
    camera = calibration(truth, key)
    model = cv2.fisheye if raw and camera["Lens"] == "Fisheye" else cv2
    matrix = np.array(camera["CamMatrixOriginal" if raw else "CamMatrix"])
    distortion = np.array(camera["Distortion"]) * raw
    points = optical(xyz)[:, None]
    return model.projectPoints(points, np.zeros(3), np.zeros(3), matrix, distortion)[0][:, 0]


def true_returns(truth, key, lidar):
    names = read_json(file(truth, key, "camera", ".json"))["lidar_ids"]
    found = truth.returns.find([names[str(int(i))] for i in lidar["lidar_id"]], lidar["timestamp"])
    assert found.min() >= 0
    return truth.returns[found]


def label_colors(truth, key):
    return cv2.imread(str(file(truth, key, "label", ".png")))[..., ::-1]


def instances(truth, key):
    return cv2.imread(str(file(truth, key, "instance", ".png", f"{ROOT}_instance")), -1)


@pytest.mark.parametrize("key", [HERO, FISHEYE])
def test_lidar_has_the_real_fields_and_undistorted_pixels(truth, key):
    lidar = dict(np.load(file(truth, key, "lidar", ".npz")))
    floats = ["points", "row", "col", "depth", "distance", "azimuth", "lidar_id"]
    types = dict.fromkeys(floats, "float64") | {"reflectance": "int64", "timestamp": "int64"}
    assert {name: str(values.dtype) for name, values in lidar.items()} == types
    expected = project(truth, key, lidar["points"], raw=False)
    np.testing.assert_allclose(np.column_stack([lidar["col"], lidar["row"]]), expected, atol=1e-6)
    np.testing.assert_allclose(lidar["distance"], np.linalg.norm(lidar["points"], axis=1))


@pytest.mark.parametrize("key", [HERO, FISHEYE])
def test_points_reach_their_true_place_through_the_written_view(truth, key):
    lidar = np.load(file(truth, key, "lidar", ".npz"))
    origin, x, y = map(np.array, calibration(truth, key)["view"].values())
    vehicle = lidar["points"] @ np.array([x, y, np.cross(x, y)]) + origin
    pose = truth.world_from_vehicle(read_json(file(truth, key, "camera", ".json"))["cam_tstamp"])
    world = vehicle @ pose[:3, :3].T + pose[:3, 3]
    np.testing.assert_allclose(world, true_returns(truth, key, lidar).xyz, atol=1e-4)
    assert truth.surface_distance(world).max() < 1e-4
    assert vehicle[:, 2].min() == pytest.approx(-0.82)


@pytest.mark.parametrize("key", [HERO, FISHEYE])
def test_labels_are_in_raw_pixels(truth, key):
    lidar = np.load(file(truth, key, "lidar", ".npz"))
    wanted = np.array(taxonomy("a2d2-38").names)[true_returns(truth, key, lidar).label]
    names, label = read_json(truth.folder / ROOT / "class_list.json"), label_colors(truth, key)

    def wrong_share(*, raw):
        pixels = project(truth, key, lidar["points"], raw=raw).round().astype(int)
        u, v = pixels.clip(0, (479, 301)).T
        seen = [names[f"#{bytes(color).hex()}"].rstrip(" 1234") for color in label[v, u]]
        return np.mean(wanted != seen)

    # The lidars sit apart from the camera, so they see a little of what it cannot.
    assert wrong_share(raw=True) < 0.12
    assert wrong_share(raw=False) > 1.4 * wrong_share(raw=True)


@pytest.mark.parametrize("key", [HERO, FISHEYE])
def test_raw_rays_project_to_their_own_pixels(truth, key):
    rays = truth.rig.cameras[key.split("/")[1]].rays(raw=True)
    v, u = np.mgrid[:302:7, :480:7].reshape(2, -1)
    np.testing.assert_allclose(project(truth, key, rays[v, u], raw=True).T, [u, v], atol=1e-3)


def test_boxes_follow_the_format_and_enclose_their_instances(truth):
    boxes = read_json(file(truth, HERO, "label3D", ".json", f"{ROOT}_bboxes")).values()
    footprint = [(-1, 1), (1, 1), (1, -1), (-1, -1)]
    unit = np.array([(x, y, z) for z in (-1, 1) for x, y in footprint]) / 2
    rays, shown = truth.rig.cameras["front_center"].rays(raw=True), instances(truth, HERO)
    for box, true in zip(boxes, truth.frames[HERO].boxes, strict=True):
        rotation = cv2.Rodrigues(np.array(box["axis"]) * box["rot_angle"])[0]
        corners = unit * box["size"] @ rotation.T + box["center"]
        np.testing.assert_allclose([box["3d_points"], true.corners], [corners] * 2, atol=1e-5)
        uv = project(truth, HERO, corners, raw=False)
        np.testing.assert_allclose(box["2d_bbox"], [*uv.min(0), *uv.max(0)], atol=1e-3)
        inside = project(truth, HERO, rays[shown == true.instance], raw=False)
        assert (inside >= uv.min(0)).all() and (inside <= uv.max(0)).all()
    assert {"Car", "Truck", "Pedestrian", "Cyclist"} <= {box["class"] for box in boxes}
    assert sum(box["axis"] == [0, 0, -1] for box in boxes) >= 3


def test_touching_cars_have_different_colours(truth):
    label, shown = label_colors(truth, HERO), instances(truth, HERO)
    assert shown.dtype == np.uint16
    assert set(np.unique(shown >> 10)) == {0, 1, 2, 3, 6}
    left, right = shown[:, :-1], shown[:, 1:]
    touching = (left != right) & (left >> 10 == 1) & (right >> 10 == 1)
    assert touching.any()
    assert (label[:, :-1] != label[:, 1:]).any(axis=2)[touching].all()


def test_the_quirks_are_there(truth):
    assert "SYNTHETIC" in (truth.folder / "SYNTHETIC.txt").read_text()
    assert not file(truth, "20181016_095036/front_center/57", "lidar", ".npz").exists()
    with Image.open(file(truth, "20181108_141609/front_center/1204", "label", ".png")) as label:
        assert label.info["gamma"] == pytest.approx(0.45455)
    repeated = [file(truth, HERO, "camera", ".png", root) for root in (ROOT, f"{ROOT}_bboxes")]
    assert repeated[0].read_bytes() == repeated[1].read_bytes()
    orders = [read_json(file(truth, key, "camera", ".json"))["lidar_ids"] for key in truth.frames]
    assert len({str(order) for order in orders}) > 1


def test_each_frame_has_bus_signals_around_its_time(truth):
    entries = [e for path in truth.folder.glob(f"{ROOT}_bus/*/bus/*") for e in read_json(path)]
    names = {file(truth, key, "camera", ".json").name for key in truth.frames}
    assert {entry["frame_name"] for entry in entries} == names
    assert sorted(len(entry["flexray"]) for entry in entries) == [25, 26, 26, 26, 26, 26]
    for entry in entries:
        speed, now = entry["flexray"]["vehicle_speed"], entry["timestamp"]
        reported = np.interp(now, speed["timestamps"], speed["values"]) / 3.6
        travelled = np.diff(truth.world_from_vehicle([now - 5000, now + 5000])[:, :3, 3], axis=0)
        assert reported == pytest.approx(np.linalg.norm(travelled) / 0.01, abs=0.01)


def shape_of(value):
    """A JSON value's keys, nesting and lengths, without its numbers."""
    if isinstance(value, dict):
        return {key: shape_of(item) for key, item in value.items()}
    return np.shape(value)


def test_files_have_the_structure_of_the_real_ones(truth, real_data):
    def pair(pattern):
        return [min(folder.rglob(pattern)) for folder in (truth.folder, real_data / "a2d2")]

    ours, real = map(read_json, pair("cams_lidars.json"))
    assert shape_of(ours) == shape_of(real)
    ours, real = map(read_json, pair("class_list.json"))
    assert [*ours.items()] == [*real.items()]
    ours, real = map(read_json, pair("*_label3D_*.json"))
    assert shape_of(ours["box_0"]) == shape_of(real["box_0"])
    ours, real = ({k: (v.dtype, v.ndim) for k, v in np.load(p).items()} for p in pair("*.npz"))
    assert ours == real
