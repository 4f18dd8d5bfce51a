import json
import shutil

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.calibration.intrinsics import find_corners, fit_camera
from tasnir_a2d2.synthetic.rig import nominal_rig
from tests.devkit.mapping.scenes import BOARD, write_boards


@pytest.fixture(scope="module", params=["front_center", "side_left"])
def boards(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("boards")
    return request.param, folder, write_boards(folder, request.param, seed=1, count=10)


def test_a_wrong_lens_is_corrected(boards, tmp_path, a2d2):
    name, folder, true = boards
    content = nominal_rig(0.375).as_json()
    for key in "CamMatrixOriginal", "CamMatrix":
        content["cameras"][name][key][0][0] *= 1.04
    content["cameras"][name]["Distortion"][0][0] = 0.05
    (base := tmp_path / "base.json").write_text(json.dumps(content))
    options = "--board", "9x6", "--camera", name, "--calibration", base
    a2d2("calibrate", "intrinsics", folder, "-o", tmp_path / "out", *options)

    written = json.loads((tmp_path / "out/cams_lidars.json").read_text())
    lens = written["cameras"][name]
    for key, matrix in (
        ("CamMatrixOriginal", true.raw_matrix),
        ("CamMatrix", true.undistorted_matrix),
    ):
        assert np.diagonal(lens[key]) == pytest.approx(matrix.diagonal(), rel=0.005)
    assert lens["Distortion"][0][0] == pytest.approx(true.distortion[0], abs=0.015)
    assert np.shape(lens["Distortion"]) == (1, len(true.distortion))
    assert written["original"]["cameras"] == content["cameras"]
    assert written["cameras"]["rear_center"] == content["cameras"]["rear_center"]
    figures = json.loads((tmp_path / "out/report.json").read_text())["sensors"][f"camera/{name}"]
    assert figures["after_px"] < 0.15 < figures["before_px"]


def test_a_lens_alone_gives_no_data_set_a_pose(boards, labelled_folder, tmp_path, a2d2):
    name, folder, true = boards
    options = "--board", "9x6", "--camera", name, "--lens", true.lens
    said = a2d2("calibrate", "intrinsics", folder, "-o", tmp_path, *options)
    assert "Use it with" not in said.stdout
    path = tmp_path / "cams_lidars.json"
    lens = json.loads(path.read_text())["cameras"][name]
    assert np.array(lens["CamMatrixOriginal"]) == pytest.approx(true.raw_matrix, rel=0.01)
    refusal = rf"cams_lidars\.json: .* {name}: it has no view.*--calibration"
    with pytest.raises(ta.DataError, match=refusal):
        ta.open(labelled_folder, calibration=path)
    with pytest.raises(ta.DataError, match=refusal):
        ta.calibrate_intrinsics(folder, tmp_path / "2", board=BOARD, camera=name, calibration=path)


def test_a_corner_that_the_quick_detector_misplaces_is_found_again(monkeypatch):
    picture = np.pad(np.kron(np.indices((7, 10)).sum(0) % 2, np.full((40, 40), 255)), 60, "maximum")
    true = np.float32([(99.5 + 40 * u, 99.5 + 40 * v) for v in range(6) for u in range(9)])
    misplaced = true.copy()
    misplaced[22] += 20
    monkeypatch.setattr(cv2, "findChessboardCorners", lambda *_: (True, misplaced))
    found = find_corners(picture.astype(np.uint8), BOARD)
    assert np.sort(found, axis=0) == pytest.approx(np.sort(true, axis=0), abs=0.1)


@pytest.mark.parametrize("shape", [(8, 8), (2, 3000), (300, 400, 3)])
def test_a_blank_picture_has_no_board(shape):
    assert find_corners(np.zeros(shape, np.uint8), BOARD) is None


def test_copies_of_one_view_are_refused(boards, tmp_path):
    _, folder, true = boards
    copies = [shutil.copy(folder / "00.png", tmp_path / f"{n}.png") for n in range(6)]
    with pytest.raises(ta.UndeterminedError, match="too similar"):
        ta.calibrate_intrinsics(copies, tmp_path / "o", board=BOARD, lens=true.lens)
    assert not (tmp_path / "o").exists()


def test_parallel_views_are_refused():
    """They cover the picture, but cannot tell a near board from a long lens."""
    grid, rng = np.mgrid[:6, :9][::-1].reshape(2, -1).T, np.random.default_rng(0)
    corners = [(u, v) for u in (20, 200, 380) for v in (20, 120, 240)]
    views = [grid * 28 + corner + rng.normal(0, 0.05, grid.shape) for corner in corners]
    with pytest.raises(ta.UndeterminedError, match="too similar"):
        fit_camera("own", "telecam", (640, 400), BOARD, views)


def test_own_camera_and_bad_input(tmp_path):
    true = write_boards(folder := tmp_path / "boards", "side_right", seed=2, count=8)
    cv2.imwrite(str(folder / "blank.png"), np.zeros(true.size[::-1], np.uint8))

    def run(pictures=folder, **options):
        options = {"board": BOARD, "lens": "Fisheye", "camera": "own"} | options
        return ta.calibrate_intrinsics(pictures, tmp_path / "out", **options)

    with pytest.raises(ta.UndeterminedError, match="Too few views: 1"):
        run(folder / "00.png")
    with pytest.raises(ta.RequestError, match="telecam or fisheye"):
        run(lens=None)
    with pytest.raises(ta.RequestError, match="inner corners"):
        run(board=(1, 6))
    with pytest.raises(ta.DataError, match="nowhere"):
        run(tmp_path / "nowhere")
    cv2.imwrite(str(tmp_path / "small.png"), np.zeros((9, 9), np.uint8))
    with pytest.raises(ta.DataError, match=r"small\.png: has a size of 9x9"):
        run([folder / "00.png", tmp_path / "small.png"])
    shutil.copy(folder / "00.png", folder / "._00.png")
    result = run()
    assert result.rig.cameras["own"].matrix == pytest.approx(true.raw_matrix, rel=0.005)
    assert "blank.png" in str(result)


def test_bursts_of_three_poses_are_refused(boards):
    name, folder, true = boards
    poses = [find_corners(cv2.imread(folder / f"0{n}.png"), BOARD) for n in (1, 4, 7)]
    rng = np.random.default_rng(0)
    views = [pose + rng.normal(0, 0.05, pose.shape) for pose in poses for _ in range(4)]
    with pytest.raises(ta.UndeterminedError, match="3 of the 6 poses"):
        fit_camera(name, true.lens.lower(), true.size, BOARD, views)


def test_nothing_is_written_into_a_data_set(tmp_path, a2d2):
    (tmp_path / "camera_lidar").mkdir()
    (base := tmp_path / "cams_lidars.json").write_text(json.dumps(nominal_rig(1).as_json()))
    options = "--board", "9x6", "--calibration", base, "-o", tmp_path / "refined"
    said = a2d2("calibrate", "intrinsics", tmp_path, *options, status=2)
    assert "inside the data set" in said.stderr
