import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.core.vegetation import evi, ndvi
from devkit.geometry.homography import ground_homography, warp_nir

WIDTH, HEIGHT = 160, 96
VIS_MATRIX = np.array([[150, 0, 79.5], [0, 150, 20], [0, 0, 1.0]])
NIR_MATRIX = np.array([[140, 0, 58], [0, 138, 25], [0, 0, 1.0]])
# Poses in a world whose ground is y = 0, with y down. The NIR camera is the lower one.
VIS_TURN, VIS_AT = cv2.Rodrigues(np.array([-0.30, 0.0, 0.0]))[0], np.array([0, -1.8, 0])
NIR_TURN, NIR_AT = cv2.Rodrigues(np.array([-0.27, 0.03, 0.02]))[0], np.array([0.1, -1.5, 0.05])
RIG = {
    "vis_matrix": VIS_MATRIX,
    "nir_matrix": NIR_MATRIX,
    "rotation": VIS_TURN.T @ NIR_TURN,
    "translation": VIS_TURN.T @ (NIR_AT - VIS_AT),
    "normal": NIR_TURN.T @ [0, 1, 0],
    "distance": 1.5,
}


def ground_seen(matrix, turn, at, width, height):
    u, v = np.meshgrid(np.arange(width), np.arange(height))
    rays = np.dstack([u, v, np.ones_like(u)]) @ np.linalg.inv(matrix).T @ turn.T
    return at + rays * (-at[1] / rays[..., 1:2])


def paint(points):
    return np.uint8(np.rint(128 + 50 * np.sin(2 * points[..., 0]) + 50 * np.sin(points[..., 2])))


def project(points, matrix, turn, at):
    return cv2.projectPoints(points, cv2.Rodrigues(turn.T)[0], -turn.T @ at, matrix, None)[0]


def test_the_homography_maps_ground_points():
    points = np.random.default_rng(0).uniform([-5, 0, 3], [5, 0, 40], (50, 3))
    in_nir = project(points, NIR_MATRIX, NIR_TURN, NIR_AT)
    moved = cv2.perspectiveTransform(in_nir, ground_homography(**RIG))
    assert np.allclose(moved, project(points, VIS_MATRIX, VIS_TURN, VIS_AT), atol=1e-6)


@pytest.mark.parametrize("table", [RIG, {"homography": ground_homography(**RIG)}])
def test_a_described_rig_aligns_the_ground(folder, table, tmp_path):
    ground = ground_seen(VIS_MATRIX, VIS_TURN, VIS_AT, WIDTH, HEIGHT)
    nir = paint(ground_seen(NIR_MATRIX, NIR_TURN, NIR_AT, 120, 100))
    folder.write("1_vis.png", paint(ground))
    folder.write("1_nir.png", nir)
    lines = ['image = "{id}_vis.png"', 'nir = "{id}_nir.png"', "[registration]"]
    lines += [f"{key} = {np.asarray(value).tolist()}" for key, value in table.items()]
    folder.write("dataset.toml", "\n".join(lines))
    uv = project(ground.reshape(-1, 3), NIR_MATRIX, NIR_TURN, NIR_AT).reshape(HEIGHT, WIDTH, 2)
    seen = ((uv > -0.5) & (uv < [119.5, 99.5])).all(axis=2)
    assert 0.5 < seen.mean() < 0.9
    ta.convert(folder.open(), tmp_path / "pack", to="hdf5")
    for sample in (folder.open()[0], ta.open(tmp_path / "pack")[0]):
        assert np.array_equal(sample.nir_mask(), seen)
        assert np.array_equal(np.isnan(sample.ndvi()), ~seen)
        assert np.abs(sample.nir() - paint(ground).astype(int))[seen].mean() < 0.6
        assert not sample.nir()[~seen].any()


def test_a_shift_leaves_a_strip_uncovered(folder):
    warped, mask = warp_nir(folder.nir, [[1, 0, 5], [0, 1, 0], [0, 0, 1]], width=32, height=24)
    assert np.array_equal(warped[:, 5:], folder.nir[:, :-5])
    assert mask[:, 5:].all()
    assert not mask[:, :5].any()


@pytest.mark.parametrize(
    "wrong",
    [
        {"normal": [0, -1, 0]},
        {"distance": 0},
        {"rotation": 2 * np.eye(3)},
        {"nir_matrix": np.zeros((3, 3))},
        {"translation": [0, 1]},
    ],
)
def test_an_impossible_rig_is_refused(wrong):
    with pytest.raises(ta.RequestError, match=next(iter(wrong))):
        ground_homography(**RIG | wrong)


@pytest.mark.parametrize(("rgb_gain", "nir_gain"), [(1, 1), (257, 1), (1, 257), (257, 257)])
def test_indices_follow_equations_7_and_8(rgb_gain, nir_gain):
    levels = [0, 1, 2, 100, 254, 255]
    cases = [(n, r, b) for n in levels for r in levels for b in levels]
    nir, red, blue = np.array(cases).T[:, None]
    rgb, nir = (
        (values * gain).astype(np.uint8 if gain == 1 else np.uint16)
        for values, gain in [(np.dstack([red, red * 0 + 77, blue]), rgb_gain), (nir, nir_gain)]
    )
    expected_ndvi = [(n - r) / (n + r) if n or r else 0 for n, r, _ in cases]
    expected_evi = [2 * (n - r) / (n + 6 * r + 7.5 * b) if n or r or b else 0 for n, r, b in cases]
    assert np.allclose(ndvi(rgb, nir)[0], expected_ndvi, atol=1e-6)
    assert np.allclose(evi(rgb, nir)[0], expected_evi, atol=1e-6)
    assert ndvi(rgb, nir).dtype == evi(rgb, nir).dtype == np.float32
