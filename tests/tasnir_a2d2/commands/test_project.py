import json
import shutil

import cv2
import numpy as np
import pytest
import tifffile

import tasnir_a2d2 as ta
from tests.support import LIDAR_KEY, file_of


def read(path):
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def stored_pixels(npz):
    return np.rint(npz["row"]).astype(int), np.rint(npz["col"]).astype(int)


def test_depth_maps_hold_metres_times_256(a2d2, real_data, npz, tmp_path):
    result = a2d2(
        "project",
        real_data / "a2d2",
        "--as",
        "depth",
        "--keep-hidden",
        "--undistort",
        "-o",
        tmp_path,
    )
    assert "1 frame" in result.stdout and "(4 skipped: 4 have no lidar)" in result.stdout
    depth = read(tmp_path / f"{LIDAR_KEY}.png")
    assert depth.dtype == np.uint16
    assert (abs(depth[stored_pixels(npz)] / 256 - npz["depth"]) < 0.002).mean() > 0.99
    assert np.count_nonzero(depth) == len({*zip(*stored_pixels(npz), strict=True)})


def test_a_frame_without_an_image_is_drawn_on_a_blank_one(a2d2, real_data, npz, tmp_path):
    a2d2("project", real_data / "a2d2", "--undistort", "--limit", 1, "-o", tmp_path)
    overlay = read(tmp_path / f"{LIDAR_KEY}.png").astype(int)
    blue, _, red = overlay[stored_pixels(npz)].T
    assert (red > blue)[npz["depth"] < 8].all()
    assert (blue > red)[npz["depth"] > 50].mean() > 0.9
    assert len(np.unique(overlay[:200, 600:1200].reshape(-1, 3), axis=0)) == 1  # the sky


def test_each_colouring_differs(labelled, tmp_path):
    sample, pictures = labelled[0], set()
    for color in "depth", "reflectance", "sensor", "class":
        ta.project(labelled[:1], tmp_path / color, color=color)
        overlay = read(tmp_path / color / f"{sample.key}.png")[..., ::-1]
        assert 0.01 < (overlay != sample.image()).any(axis=2).mean() < 0.5
        pictures.add(overlay.tobytes())
    assert len(pictures) == 4


def test_open3d_reads_the_labelled_clouds(a2d2, labelled, labelled_folder, tmp_path):
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    options = "--as", "points", "--frame", "vehicle", "--color", "class", "--limit", 1
    a2d2("project", labelled_folder, *options, "-o", tmp_path)
    sample = labelled[0]
    cloud = open3d.t.io.read_point_cloud(str(tmp_path / f"{sample.key}.ply")).point
    labels = cloud.label.numpy().ravel()
    np.testing.assert_allclose(cloud.positions.numpy(), sample.lidar("vehicle").xyz, atol=1e-4)
    np.testing.assert_array_equal(labels, sample.point_labels())
    assert (cloud.colors.numpy()[labels == labelled.taxonomy.index("Car")] == (255, 0, 0)).all()


def test_accumulation_and_interpolation_each_fill_more_pixels(a2d2, drive_folder, tmp_path):
    key, filled = ta.open(drive_folder).select(start=0.5)[0].key, []
    for number, options in enumerate([[], ["--accumulate", 0.8], ["--accumulate", 0.8, "--dense"]]):
        out = tmp_path / str(number)
        a2d2("project", drive_folder, "--key", key, "--as", "depth", *options, "-o", out)
        filled.append(np.count_nonzero(read(out / f"{key}.png")))
    assert 1.5 * filled[0] < filled[1] < filled[2] / 1.5


def test_a_bad_frame_fails_alone(a2d2, labelled, labelled_folder, tmp_path):
    source = shutil.copytree(labelled_folder, tmp_path / "data")
    key = labelled[0].key
    broken = file_of(source, key, "lidar", ".npz")
    broken.write_bytes(broken.read_bytes()[:999])
    result = a2d2("project", source, "-o", tmp_path / "out", status=1)
    assert broken.name in result.stderr and "1 failed" in result.stdout
    assert len(list((tmp_path / "out").rglob("*.png"))) == len(labelled.select(has="lidar")) - 1
    assert list(json.loads((tmp_path / "out/manifest.json").read_text())["failed"]) == [key]


def test_a_job_with_no_usable_frame_says_what_is_missing(a2d2, incomplete_copy, tmp_path):
    out = tmp_path / "out"
    result = a2d2("project", incomplete_copy, "--color", "class", "-o", out, status=1)
    assert "No frame has lidar and label" in result.stderr
    (incomplete_copy / "cams_lidars.json").unlink()
    assert "cams_lidars.json" in a2d2("project", incomplete_copy, "-o", out, status=1).stderr
    assert not out.exists()


@pytest.mark.parametrize("kind", ["ndvi", "evi"])
def test_an_index_is_a_float_raster_with_no_data_where_it_is_undefined(a2d2, kind, tmp_path):
    random = np.random.default_rng(0)
    bgr, nir = (random.integers(1, 256, (20, 30, *c), np.uint8) for c in ([3], []))
    bgr[0], nir[0], nir[1] = 0, 0, 0
    for band, pixels in ("rgb", bgr), ("nir", nir):
        (tmp_path / "pairs" / band).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "pairs" / band / "a.png"), pixels)
    a2d2("project", tmp_path / "pairs", "--as", kind, "-o", tmp_path / "out")
    (file,) = (tmp_path / "out").rglob("a.tif")
    n, r, b = (band[1:].astype(float) for band in (nir, bgr[..., 2], bgr[..., 0]))
    expected = (n - r) / (n + r) if kind == "ndvi" else 2 * (n - r) / (n + 6 * r + 7.5 * b)
    for values in read(file), tifffile.imread(file):  # OpenCV reads with libtiff, as GDAL does
        assert values.dtype == np.float32 and np.isnan(values[0]).all()
        np.testing.assert_allclose(values[1:], expected, atol=1e-6)
    with tifffile.TiffFile(file) as tiff:
        assert tiff.pages[0].tags["GDAL_NODATA"].value == "nan"


def test_an_index_needs_nir_and_takes_no_option_of_lidar(labelled, tmp_path):
    with pytest.raises(ta.MissingError, match="0 with nir"):
        ta.project(labelled, tmp_path, kind="ndvi")
    with pytest.raises(ta.RequestError, match="dense applies to lidar"):
        ta.project(labelled, tmp_path, kind="evi", dense=True)
