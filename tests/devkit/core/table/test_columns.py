import json
import re

import cv2
import numpy as np
import polars as pl
import pytest

import tasnir_a2d2 as ta
from devkit.storage import Folder
from tests.support import IMAGE_KEY, LIDAR_KEY, file_of


def row_of(table, key):
    return table.row(by_predicate=pl.col("key") == key, named=True)


def test_real_files(real, real_data, npz):
    table, root = real.table(), real_data / "a2d2"
    assert table["key"].to_list() == real.keys()
    pictured, scanned = row_of(table, IMAGE_KEY), row_of(table, LIDAR_KEY)
    grey = cv2.cvtColor(cv2.imread(file_of(root, IMAGE_KEY, "camera", ".png")), cv2.COLOR_BGR2GRAY)
    assert pictured["brightness"] == pytest.approx(grey.mean() / 255, abs=1e-3)
    packed = cv2.imread(file_of(root, IMAGE_KEY, "label", ".png")) @ [1, 1 << 8, 1 << 16]
    shares = {}
    for color, name in json.loads(next(root.rglob("class_list.json")).read_text()).items():
        column = "share_" + re.sub("[^a-z]+", "_", name.rstrip(" 1234").lower())
        shares[column] = shares.get(column, 0) + np.mean(packed == int(color[1:], 16))
    assert {n: v for n, v in pictured.items() if "share_" in n} == pytest.approx(shares)
    boxes = json.loads(file_of(root, LIDAR_KEY, "label3D", ".json").read_text()).values()
    for category in {box["class"] for box in boxes}:
        distances = [np.hypot(*box["center"][:2]) for box in boxes if box["class"] == category]
        assert scanned[f"boxes_{category.lower()}"] == len(distances)
        assert scanned[f"nearest_{category.lower()}_m"] == pytest.approx(min(distances))
    assert scanned["points"] == len(npz["points"])
    assert (scanned["boxes_animal"], scanned["nearest_animal_m"]) == (0, None)
    assert {pictured[name] for name in ("points", "boxes_car", "ndvi", "timestamp_us")} == {None}
    assert scanned["share_car"] is scanned["brightness"] is None


def test_catalog_time_and_bus(labelled):
    frames = labelled[[3, 0, 3, 5]]
    splits = {key: name for name, part in labelled.splits().items() for key in part.keys()}  # noqa: SIM118
    for sample, row in zip(frames, frames.table().rows(named=True), strict=True):
        names = "key", "scene", "camera", "split", "timestamp_us"
        own = sample.key, sample.scene, sample.camera_name, splits[sample.key], sample.timestamp_us
        assert tuple(row[name] for name in names) == own
        bus = {name: None if np.isnan(value) else value for name, value in sample.bus().items()}
        assert {name: row[name] for name in bus} == bus and bus["vehicle_speed"] is not None
        assert row["latitude"] == pytest.approx(bus["latitude_degree"])


def test_views_and_taxonomies(labelled, reads):
    labelled.table(["share_*", "brightness"])
    reads.clear()
    labelled.relabeled("xmuda-10").table("share_*")
    assert not reads
    view = labelled.undistorted().cropped(left=0, top=150, width=300, height=150)
    view = view.relabeled("xmuda-10")
    table = view.table(["share_*", "brightness"])
    counts = np.array([np.bincount(s.label().ravel(), minlength=256)[:10] for s in view])
    assert table[:, 1:11].to_numpy() == pytest.approx(counts / counts.sum(axis=1, keepdims=True))
    grey = [cv2.cvtColor(s.image(), cv2.COLOR_RGB2GRAY).mean() / 255 for s in view]
    assert table["brightness"].to_list() == pytest.approx(grey, abs=1e-3)


def test_a_pack_gives_the_same(labelled, tmp_path):
    ta.convert(labelled[:2], tmp_path / "pack", to="hdf5")
    packed, own = ta.open(tmp_path / "pack").table(), labelled[:2].table()
    for ours, theirs in zip(packed.rows(named=True), own.rows(named=True), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_image_folder_with_odd_classes(tmp_path):
    images = {"rgb": np.full((4, 4, 3), 13107, np.uint16), "nir": np.full((4, 4), 153, np.uint8)}
    for number, ids in enumerate([[0, 1, 2, 255], [255] * 4]):
        for kind, pixels in (images | {"labels": np.uint8([ids] * 4)}).items():
            (tmp_path / "data" / kind).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(tmp_path / "data" / kind / f"{number}.png", pixels)
    data = ta.open(tmp_path / "data", classes=["Tall grass", "tall-grass", "Straße (neu)"])
    first, ignored = data.table().rows(named=True)
    shares = "share_tall_grass", "share_tall_grass_1", "share_straße_neu_"
    assert [first[name] for name in shares] == [1 / 3] * 3
    assert [ignored[name] for name in shares] == [None] * 3
    assert (first["brightness"], first["ndvi"]) == pytest.approx((0.2, 0.5))
    assert first["scene"] is first["split"] is first["points"] is None
    assert data.select(where="share_straße_neu > 0").keys() == [first["key"]]


def test_an_empty_selection_has_the_types(labelled):
    names = ["scene", "split", "points", "share_car", "boxes_car", "timestamp_us"]
    assert labelled[:0].table(names).schema == labelled.table(names).schema


def test_box_categories_of_a_plug_in_come_from_its_data(tmp_path):
    class Trams(ta.FileSource):
        def boxes(self, row):
            return [ta.Box("Old tram", np.array([3.0, 4, 9]), np.ones(3), np.eye(3), "camera/c")][
                :row
            ]

    (tmp_path / "a").touch()
    files = {f"s/c/{number}": {"image": "a", "boxes": "a"} for number in range(2)}
    data = ta.Dataset.of(Trams(Folder(tmp_path), files))
    assert data.select(where="nearest_old_tram_m = 5").keys() == ["s/c/1"]
    assert data.table("boxes_*").rows() == [("s/c/0", 0), ("s/c/1", 1)]
