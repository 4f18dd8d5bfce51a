import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.draw.moments import Playback
from tasnir_a2d2.draw.plots import lidars_reaching
from tasnir_a2d2.draw.sheet import surround_page
from tests.support import IMAGE_KEY, LIDAR_KEY, file_of


def count(image, color):
    return int((image == color).all(axis=2).sum())


def test_a_sheet_needs_no_display_and_no_extra(incomplete_folder, tmp_path):
    hide = "import sys; sys.modules.update(open3d=None, matplotlib=None, av=None, rerun=None)"
    code = f"{hide}; from tasnir_a2d2.cli import main; main()"
    arguments = ["visualize", incomplete_folder, "-o", tmp_path / "x.png"]
    environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, env=environment)
    assert cv2.imread(str(tmp_path / "x.png")).shape[1] > 1900


def test_drawing_a_sheet_imports_no_heavy_module(labelled_folder, tmp_path):
    draw = "ta.visualize(ta.open(sys.argv[1]), sys.argv[2])"
    code = f"import sys, tasnir_a2d2 as ta; {draw}; print(*sys.modules)"
    command = [sys.executable, "-c", code, labelled_folder, tmp_path / "x.png"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert not imported & {"matplotlib", "rerun", "open3d", "av", "devkit.mapping", "small_gicp"}


def test_every_real_frame_has_a_sheet_with_its_classes_in_the_legend(real):
    for sample in real.select(has="label"):
        legend = ta.draw.sheet(sample)[645:]
        shown = {i for i, color in enumerate(real.taxonomy.colors) if count(legend, color) == 225}
        assert len(shown) > 5
        assert shown <= set(np.unique(sample.label()))


def test_a_sheet_reads_the_pixels_of_a_crop(incomplete):
    crop = incomplete[IMAGE_KEY].cropped(left=30, top=200, width=400, height=100)
    stored = cv2.imread(file_of(Path(incomplete.roots[0]), IMAGE_KEY, "camera", ".png"))
    once = crop.cached()
    for _ in "decoded", "kept":
        assert np.array_equal(once.image(), stored[200:300, 30:430, ::-1])


def test_boxes_are_drawn_where_the_file_has_them(real, real_data):
    sample = real.undistorted()[LIDAR_KEY]
    stored = json.loads(file_of(real_data / "a2d2", LIDAR_KEY, "label3D", ".json").read_text())
    image = ta.draw.with_boxes(
        np.zeros((1208, 1920, 3), np.uint8), sample.camera, sample.boxes()[1:2]
    )
    rows, columns = np.nonzero(image.any(axis=2))
    left, _, right, bottom = stored["box_1"]["2d_bbox"]
    np.testing.assert_allclose(
        [columns.min(), columns.max(), rows.max()], [left, right, bottom], atol=3
    )


def test_from_above_ahead_is_right_and_left_is_up(incomplete):
    cloud = incomplete[LIDAR_KEY].lidar("vehicle")[:1]
    cloud.xyz[:] = 20, 10, 0
    red = np.array([[255, 0, 0]], np.uint8)
    image = ta.draw.birds_eye(cloud, colors=red, size=(400, 200), range_m=40)
    assert np.argwhere((image == red).all(axis=2)).mean(axis=0).tolist() == [50, 300]


def test_lidars_reach_the_road_where_real_returns_lie_and_not_beside_the_car(real):
    assert lidars_reaching(real.rig, real[LIDAR_KEY].lidar("vehicle").xyz).min() >= 1
    assert not lidars_reaching(real.rig, np.array([[1.5, 1.5, -0.82], [4.5, 0, -0.82]])).any()


def test_the_panorama_has_each_camera_in_its_direction(drive_folder, tmp_path):
    ignore = shutil.ignore_patterns("lidar")
    source = shutil.copytree(drive_folder, tmp_path / "drive", ignore=ignore)
    colors = {"frontcenter": (250, 0, 0), "sideleft": (0, 250, 0), "rearcenter": (0, 0, 250)}
    for tag, color in colors.items():
        for path in source.rglob(f"*{tag}*.png"):
            cv2.imwrite(str(path), np.full((151, 240, 3), color[::-1], np.uint8))
    playback = Playback.of(ta.open(source))
    horizon = surround_page(playback[playback.most_complete()], show="panorama")[170]
    found = [horizon[int(len(horizon) * share)] for share in (0.5, 0.25, 0.98)]
    np.testing.assert_allclose(found, list(colors.values()), atol=40)


@pytest.mark.parametrize("show", ["sheet", "surround", "mosaic", "panorama", "bus", "rig"])
def test_every_view_of_a_drive(a2d2, drive_folder, tmp_path, show):
    pytest.importorskip("matplotlib")
    a2d2("visualize", drive_folder, "--show", show, "-o", tmp_path / "x.png")
    assert cv2.imread(str(tmp_path / "x.png")).std() > 20


@pytest.mark.parametrize("lost", ["bus", "lidar", "cam_side_left"])
def test_a_partial_drive_is_drawn_and_names_what_it_lacks(a2d2, drive_folder, tmp_path, lost):
    source = shutil.copytree(drive_folder, tmp_path / "drive", ignore=shutil.ignore_patterns(lost))
    result = a2d2("visualize", source, "-o", tmp_path / "x.png")
    assert lost.removeprefix("cam_") in result.stderr
    assert cv2.imread(str(tmp_path / "x.png")).std() > 20


def test_a_vis_nir_sheet_shows_vegetation_green(real_data):
    image = ta.draw.sheet(ta.open(real_data / "goose")[0]).astype(int)
    ndvi = image[46 : 46 + 469, 1944 : 1944 + 960]
    greenness = ndvi[..., 1] - ndvi[..., 0]
    assert greenness[100:200, :300].mean() > 20 > -20 > greenness[5:25, 350:450].mean()


def test_other_points_cannot_take_the_samples_classes(labelled):
    sample = labelled.select(has=["lidar", "label"])[0]
    with pytest.raises(ta.RequestError, match="own points"):
        ta.draw.lidar_overlay(sample, "class", sample.lidar()[::-1])


def test_boxes_take_one_colour_or_one_each(labelled):
    sample = labelled.select(has="boxes")[0]
    blank, red, blue = np.zeros((*sample.size[::-1], 3), np.uint8), (255, 0, 0), (0, 0, 255)
    sides = [(30, -3, 0), (15, 2, 0)]  # the farther box comes first, and is on the right
    boxes = [ta.Box.from_yaw("Car", center, (4, 2, 2), 0, sample.camera.frame) for center in sides]
    image = ta.draw.with_boxes(blank, sample.camera, boxes, [red, blue], names=False)
    left, right = np.array_split(image, 2, axis=1)
    assert count(left, blue) > 50 and count(right, red) > 50
    assert count(left, red) == count(right, blue) == image[..., 1].max() == 0
    assert ta.draw.with_boxes(blank, sample.camera, boxes, red)[..., 2].max() < 30
    in_vehicle = list(map(sample.transform_into("vehicle").apply, boxes))
    above = ta.draw.birds_eye(None, in_vehicle, box_colors=[red, blue])
    assert (
        np.argwhere((above == red).all(2))[:, 1].min()
        > np.argwhere((above == blue).all(2))[:, 1].max()
    )
    for wrong in [red] * 3, "red", (1.0, 0, 0), (256, 0, 0):
        with pytest.raises(ta.RequestError, match="one for each of the 2 boxes"):
            ta.draw.with_boxes(blank, sample.camera, boxes, wrong)


def test_a_grid_shows_every_frame_and_goes_on_after_a_damaged_one(a2d2, tmp_path):
    (folder := tmp_path / "data/images").mkdir(parents=True)
    for number in range(5):
        cv2.imwrite(
            str(folder / f"{number}.png"), np.full((30, 40, 3), (40 * number, 0, 200), np.uint8)
        )
    (folder / "3.png").write_bytes((folder / "3.png").read_bytes()[:60])
    result = a2d2("visualize", folder.parent, "--show", "grid", "-o", tmp_path / "x.png", status=1)
    page = cv2.imread(str(tmp_path / "x.png"))
    assert [count(page, (40 * n, 0, 200)) for n in range(5)] == [*[480 * 360] * 3, 0, 480 * 360]
    assert "3.png" in result.stderr
