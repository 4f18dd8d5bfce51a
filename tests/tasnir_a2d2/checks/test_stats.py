import json
import shutil
import sys
from collections import Counter

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import file_of
from tests.tasnir_a2d2.checks.damage import KEY


def test_real_pixels(real, real_data):
    root = real_data / "a2d2/camera_lidar_semantic"
    pixels, frames = Counter(), Counter()
    for path in root.rglob("*_label_*.png"):
        packed, here = cv2.imread(path) @ np.array([1, 1 << 8, 1 << 16], np.int32), Counter()
        for color, name in json.loads((root / "class_list.json").read_text()).items():
            mask = packed == int(color[1:], 16)
            here[name.rstrip(" 1234")] += int(np.count_nonzero(mask))
        pixels.update(here)
        frames.update(list(+here))
    stats = ta.stats(real)
    assert stats["classes"] == {
        name: {"pixels": count, "share": count / (4 * 1920 * 1208), "frames": frames[name]}
        for name, count in pixels.items()
    }
    assert stats["frames_with"]["derived_instances"] == 4


def test_real_trucks_behind_a_guard_rail_count_once(real):
    stats = ta.stats(real["20181108_141609/front_center/11097"])
    assert stats["instances"]["Truck"] == 5  # three behind the rail and two ahead


@pytest.mark.parametrize("width", [480, 160])
def test_derived_objects_are_those_of_the_coco_export(frames, tmp_path, width):
    shutil.rmtree(frames / "camera_lidar_semantic_instance")
    view = ta.open(frames).resized(width=width, height=302)
    ta.convert(view, tmp_path / "coco", to="coco")
    files = [json.loads(path.read_text()) for path in tmp_path.glob("coco/*/instances_*.json")]
    crowd = Counter(annotation["iscrowd"] for file in files for annotation in file["annotations"])
    counted = ta.stats(view)["instances"]
    assert crowd[1] > 0 and sum(counted.values()) == crowd[0]
    ta.convert(view, tmp_path / "pack", to="hdf5")
    assert ta.stats(ta.open(tmp_path / "pack"))["instances"] == counted


def test_boxes_and_instances(labelled, labelled_folder):
    stats = ta.stats(labelled)
    files = [json.loads(path.read_text()) for path in labelled_folder.rglob("*_label3D_*")]
    cars = np.array([b["center"] for f in files for b in f.values() if b["class"] == "Car"])
    distances, azimuths = np.hypot(*cars.T[:2]), np.degrees(np.arctan2(cars[:, 1], cars[:, 0]))
    assert stats["boxes"]["Car"] == {
        "count": len(cars),
        "mean_distance_m": pytest.approx(distances.mean(), abs=0.001),
        "distances": np.histogram(distances, stats["distance_edges_m"])[0].tolist(),
        "azimuths": np.histogram(azimuths, stats["azimuth_edges_deg"])[0].tolist(),
    }
    ids = [np.unique(cv2.imread(path, -1)) for path in labelled_folder.rglob("*_instance_*.png")]
    assert stats["instances"]["Pedestrian"] == np.sum(np.concatenate(ids) >> 10 == 2) > 0


def test_views_count(labelled):
    view = labelled.undistorted().resized(width=100, height=60).relabeled("xmuda-10")
    expected = np.bincount(np.ravel([sample.label() for sample in view]), minlength=256)
    stats = ta.stats(view)
    assert [entry["pixels"] for entry in stats["classes"].values()] == expected[:10].tolist()
    assert stats["ignored_pixels"] == expected[255] > 0
    assert sum(entry["share"] for entry in stats["classes"].values()) == pytest.approx(1)


def test_packs_and_workers_give_the_same(labelled, tmp_path):
    ta.convert(labelled, tmp_path / "pack", to="hdf5")
    twice = list(range(6)) * 2
    assert ta.stats(ta.open(tmp_path / "pack")[twice], workers=2) == ta.stats(labelled[twice])


def test_a_broken_frame_fails_but_the_rest_is_counted(a2d2, frames):
    expected = ta.stats(ta.open(frames).select(exclude=KEY))
    file_of(frames, KEY, "label3D", ".json").write_text("{")
    result = a2d2("stats", frames, "--json", status=1)
    stats = json.loads(result.stdout)
    assert list(stats["failed"]) == [KEY] and KEY in result.stderr
    assert stats | {"failed": {}} == expected


def test_nothing_to_count(a2d2, drive_folder):
    assert "has a label" in a2d2("stats", drive_folder, status=1).stderr


def test_tables_need_no_extra(a2d2, labelled_folder, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    tables = a2d2("stats", labelled_folder, "--limit", 2).stdout
    assert "RD normal street" in tables and "frames: 2, 2 with labels" in tables
    result = a2d2("stats", labelled_folder, "-o", tmp_path / "a.png", status=1)
    assert "[viz-headless]" in result.stderr


def test_plots(a2d2, frames, pairs, tmp_path):
    pytest.importorskip("matplotlib")
    printed = a2d2("stats", frames, "--json", "-o", tmp_path / "out").stdout
    assert (tmp_path / "out/stats.json").read_text() == printed
    assert cv2.imread(tmp_path / "out/stats.png").std() > 20
    ta.stats(ta.open(pairs, classes=[f"$\\{n}$" for n in range(23)]), tmp_path / "a.svg")
    assert "$\\16$" in (tmp_path / "a.svg").read_text()
    for root in "camera_lidar_semantic", "camera_lidar_semantic_instance":
        shutil.rmtree(frames / root)
    assert ta.stats(ta.open(frames), tmp_path / "boxes.pdf")["classes"] == {}
    a2d2("stats", frames, "-o", tmp_path / "a.txt", status=2)
    a2d2("stats", frames, "-o", frames / "a.png", status=2)


def test_a_sample_is_counted_and_a_path_refused(labelled, labelled_folder):
    assert ta.stats(labelled[0])["frames"] == 1
    with pytest.raises(ta.RequestError, match=r"ta\.open"):
        ta.stats(labelled_folder)


@pytest.mark.parametrize("name", ["ndvi", "evi"])
def test_vegetation_of_real_frames_without_labels(a2d2, real_data, tmp_path, name):
    values = []
    for number, sample in enumerate(ta.open(real_data / "cwfid")[:3]):
        image, nir = sample.image()[: 200 + 50 * number], sample.nir()[: 200 + 50 * number]
        for kind, pixels in ("rgb", image[..., ::-1]), ("nir", nir):
            (tmp_path / kind).mkdir(exist_ok=True)
            cv2.imwrite(tmp_path / kind / f"{number}.png", pixels)
        red, blue, nir = (band.ravel().astype(float) for band in (*image.T[::2], nir.T))
        below = nir + red if name == "ndvi" else (nir + 6 * red + 7.5 * blue) / 2
        values += [np.divide(nir - red, below, out=np.zeros_like(red), where=below > 0)]
    values, found = np.concatenate(values), ta.stats(ta.open(tmp_path))["vegetation"][name]
    assert found["pixels"] == sum(found["histogram"]) == len(values)
    assert (found["mean"], found["std"]) == pytest.approx((values.mean(), values.std()), abs=1e-5)
    expected = np.percentile(values, [5, 25, 50, 75, 95])
    assert [*found["percentiles"].values()] == pytest.approx(expected, abs=0.02)
    below = np.cumsum(found["histogram"])[:-1]  # a value on an edge may be rounded either way
    low, high = (
        np.sort(values).searchsorted(np.add(found["edges"][1:-1], e)) for e in (-1e-6, 1e-6)
    )
    assert (low <= below).all() and (below <= high).all()
    assert f"{values.mean():.2f}" in a2d2("stats", tmp_path).stdout
