"""A data set that is added from outside the package, by examples/kitti_odometry.py."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit import datasets
from devkit.storage import Folder
from tests.support import ROOT

# The matrices of KITTI's odometry sequence 00, rounded.
CALIBRATION = """\
P0: 718.856 0 607.1928 0 0 718.856 185.2157 0 0 0 1 0
P1: 718.856 0 607.1928 -386.1448 0 718.856 185.2157 0 0 0 1 0
P2: 718.856 0 607.1928 45.38225 0 718.856 185.2157 -0.1130887 0 0 1 0.003779761
P3: 718.856 0 607.1928 -337.2877 0 718.856 185.2157 2.369057 0 0 1 0.004915215
Tr: 0.0004277 -0.9999672 -0.0080845 -0.0119846 -0.0072106 0.0080812 -0.9999413 -0.0540398 \
0.9999739 0.0004859 -0.0072069 -0.2921969
"""


@pytest.fixture
def sequence(tmp_path):
    """Three frames of a ring-shaped wall, all round the lidar."""
    folder, random = tmp_path / "sequences/00", np.random.default_rng(0)
    for name in "image_2", "velodyne":
        (folder / name).mkdir(parents=True)
    (folder / "calib.txt").write_text(CALIBRATION)
    for number in range(3):
        angle, z = random.uniform((-np.pi, -1.7), (np.pi, 1), (3000, 2)).T
        xy = (10 + number) * np.array([np.cos(angle), np.sin(angle)])
        points = np.column_stack([*xy, z, random.random(3000)])
        points.astype("<f4").tofile(folder / f"velodyne/{number:06d}.bin")
        cv2.imwrite(folder / f"image_2/{number:06d}.png", np.full((376, 1241, 3), number, np.uint8))
    return folder


@pytest.fixture
def plug_in(monkeypatch):
    monkeypatch.setattr(datasets, "_registered", [])
    monkeypatch.delitem(sys.modules, "kitti_odometry", raising=False)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("A2D2_PLUGINS", "kitti_odometry")


def depth_by_kittis_formula(sequence, number):
    rows = {line[:2]: np.array(line[3:].split(), float) for line in CALIBRATION.splitlines()}
    points = np.fromfile(sequence / f"velodyne/{number:06d}.bin", "<f4").reshape(-1, 4)
    points = np.column_stack([points[:, :3], np.ones(len(points))])
    u, v, z = rows["P2"].reshape(3, 4) @ np.vstack(
        [rows["Tr"].reshape(3, 4) @ points.T, points[:, 3]]
    )
    u, v = np.round([u / z, v / z]).astype(int)
    inside = (z > 0) & (u >= 0) & (u < 1241) & (v >= 0) & (v < 376)
    depth = np.zeros((376, 1241))
    depth[v[inside], u[inside]] = z[inside]
    return depth


def test_the_example_projects_visualizes_and_packs(sequence, tmp_path):
    script = [sys.executable, ROOT / "examples/kitti_odometry.py", sequence, tmp_path / "out"]
    subprocess.run(script, check=True)
    expected = depth_by_kittis_formula(sequence, 1)
    written = cv2.imread(tmp_path / "out/depth/00/left/1.png", cv2.IMREAD_UNCHANGED)
    assert np.count_nonzero(expected) > 500
    np.testing.assert_allclose(written / 256, expected, atol=0.02)
    assert cv2.imread(tmp_path / "out/sheet.png").any()

    pack = ta.open(tmp_path / "out/pack")  # it needs no plug-in
    assert pack.keys() == ["00/left/0", "00/left/1", "00/left/2"]
    assert list(pack.splits()) == ["all"]
    np.testing.assert_allclose(pack[1].depth(), expected, atol=0.02)


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("project --as overlay --workers 2 -o out", "out/00/left/2.*"),
        ("project --as points -o out", "out/00/left/2.*"),
        ("convert --to kitti -o out", "out/*/velodyne/000002.bin"),
        ("convert --to hdf5 --size 620x188 -o out", "out/pack.json"),
        ("visualize -o out.png", "out.png"),
        ("check -o out.json", "out.json"),
    ],
)
def test_the_commands_take_a_plug_in(sequence, tmp_path, command, written):
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "examples"]))
    environment = os.environ | {"A2D2_PLUGINS": "kitti_odometry", "PYTHONPATH": paths}
    call = [sys.executable, "-m", "tasnir_a2d2", *command.split(), sequence]
    subprocess.run(call, env=environment, cwd=tmp_path, check=True)
    assert list(tmp_path.glob(written))


def test_a_split_file_uses_the_data_sets_own_names(sequence, plug_in, tmp_path):
    scheme = tmp_path / "mine.toml"
    scheme.write_text('[val]\nfrom_frame = {"00" = 2}\ncameras = ["LEFT"]\n[train]\nrest = true')
    assert ta.open(sequence).select(split=f"{scheme}/val").keys() == ["00/left/2"]
    scheme.write_text('[val]\nscenes = ["20180807_145028"]')
    with pytest.raises(ta.DataError, match="nearest is '00'"):
        ta.open(sequence).select(split=f"{scheme}/val")
    with pytest.raises(ta.RequestError, match="split scheme 'xmuda'"):
        ta.open(sequence).select(split="xmuda/test")


def test_files_that_a_plug_in_does_not_read_are_reported(sequence, plug_in):
    (sequence / "image_2/000007.png").touch()
    assert [(u.count, u.example) for u in ta.open(sequence).unread] == [
        (1, f"{sequence}/image_2/000007.png")
    ]


def test_a_plug_in_leaves_other_data_alone(plug_in, labelled, labelled_folder):
    assert ta.open(labelled_folder).keys() == labelled.keys()


def test_options_that_a_plug_in_does_not_take_are_refused(sequence, plug_in):
    with pytest.raises(ta.RequestError, match="A2D2's own files"):
        ta.open(sequence, stored="raw")


@pytest.fixture
def toy(tmp_path):
    """Make a dataset of one frame, whose reader has these attributes."""

    def make(**attributes):
        cv2.imwrite(tmp_path / "image.png", np.zeros((40, 60), np.uint8))
        matrix = [[50, 0, 30], [0, 50, 20], [0, 0, 1]]
        camera = ta.Camera("front", "pinhole", 60, 40, matrix, np.zeros(5), matrix)
        mount = ta.Transform(np.eye(4), "vehicle", "camera/front")
        attributes.setdefault("rig", ta.Rig({"front": camera}, {"camera/front": mount}))
        files = dict.fromkeys(
            {"image", "lidar", "boxes", "label"} & {*attributes, "image"}, "image.png"
        )
        reader = type("Toy", (ta.FileSource,), attributes)
        return ta.Dataset.of(reader(Folder(tmp_path), {"farm/front/0": files}))

    return make


def cloud_of(reflectance=None, frame="camera/front"):
    return lambda self, row: ta.PointCloud(np.array([[5.0, 0, 0]]), reflectance, frame=frame)


@pytest.mark.parametrize(
    ("lidar", "message"),
    [
        (cloud_of(np.array([0.7])), "reflectance is float64, not uint8"),
        (cloud_of(frame="vehicle"), "camera/front"),
        (lambda self, row: np.zeros(5).reshape(-1, 4), "cannot reshape"),
    ],
)
def test_a_readers_bad_cloud_is_a_finding_about_its_frame(toy, lidar, message):
    (finding,) = (
        f for f in ta.check(toy(lidar=lidar), workers=1).findings if f.severity == "error"
    )
    assert "farm/front/0" in finding.message and message in finding.message


def test_a_column_that_the_data_set_lacks_is_no_damage(toy):
    dataset = toy(lidar=cloud_of())
    assert dataset[0].depth()[20, 30] == 5
    assert not [f for f in ta.check(dataset, workers=1).findings if "point" in f.message]
    with pytest.raises(ta.MissingError, match="points have no reflectance"):
        _ = dataset[0].lidar().reflectance


def test_box_classes_survive_the_exports(toy, tmp_path_factory):
    boxes = [ta.Box.from_yaw(n, (9, 0, 0), (1, 1, 1), 0, "camera/front") for n in ("car", "cone")]
    dataset = toy(lidar=cloud_of(np.uint8([9])), boxes=lambda self, row: boxes)
    ta.convert(dataset, pack := tmp_path_factory.mktemp("pack"), to="hdf5", workers=1)
    assert [box.category for box in ta.open(pack)[0].boxes()] == ["car", "cone"]
    ta.convert(dataset, kitti := tmp_path_factory.mktemp("kitti"), to="kitti", workers=1)
    rows = next(kitti.glob("*/label_2/*.txt")).read_text().splitlines()
    assert [row.split()[0] for row in rows] == ["Car", "cone"]


def test_labels_need_classes_which_may_be_a_list(toy):
    assert toy(label=None, taxonomy=["soil"])[0].taxonomy.names == ("soil",)
    with pytest.raises(ta.RequestError, match="Toy has labels"):
        toy(label=None)


def test_a_job_redoes_its_frames_after_the_reader_was_edited(
    sequence, plug_in, tmp_path, monkeypatch
):
    code = (ROOT / "examples/kitti_odometry.py").read_text()
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kitti_odometry.py").write_text(code)
    options = {"out": tmp_path / "out", "kind": "depth", "workers": 1}
    assert [ta.project(ta.open(sequence), **options).resumed for _ in range(2)] == [0, 3]
    (tmp_path / "kitti_odometry.py").write_text(f"{code}# edited")
    assert ta.project(ta.open(sequence), **options).resumed == 0


def test_a_pinhole_refuses_distortion():
    with pytest.raises(ta.RequestError, match="telecam"):
        ta.Camera("side", "pinhole", 60, 40, np.eye(3), [-0.25, 0, 0, 0, 0], np.eye(3))


def test_a_plug_in_that_cannot_be_imported_is_named(sequence, monkeypatch):
    monkeypatch.setenv("A2D2_PLUGINS", "no_such_reader")
    with pytest.raises(ta.RequestError, match="A2D2_PLUGINS names 'no_such_reader'"):
        ta.open(sequence)
