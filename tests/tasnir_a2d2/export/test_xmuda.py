import csv
import json
import pickle
import shutil

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import file_of


def entries(out, split="train"):
    return pickle.loads((out / f"preprocess/{split}.pkl").read_bytes())


def test_numpy_1_finds_what_the_loader_relies_on(labelled, old_numpy_reader, tmp_path):
    ta.convert(labelled, tmp_path, to="xmuda")
    found = old_numpy_reader("export/readers/read_xmuda.py", tmp_path)
    assert found["numpy"].startswith("1.")
    table = list(csv.DictReader((tmp_path / "ids.csv").read_text().splitlines()))
    assert [row["key"][:15] for row in table if row["list"] == "test"] == ["20180807_145028"]
    assert len(table) == sum(map(len, found["splits"].values()))
    for row in table:
        entry, sample = found["splits"][row["list"]][int(row["id"])], labelled[row["key"]]
        assert entry["types"] == ["float32", "uint8", "float32"]
        assert np.allclose(entry["points"], sample.lidar().xyz)
        assert entry["seg_labels"] == sample.as_stored().point_labels().clip(max=55).tolist()
        stored = np.load(f"{labelled.roots[0]}/camera_lidar_semantic/{entry['lidar_path']}")
        rows, columns = np.array(entry["points_img"]).T
        assert rows == pytest.approx(stored["row"].clip(0), abs=0.01)
        assert columns == pytest.approx(stored["col"].clip(0), abs=0.01)
        pixels = sample.undistorted().image()[rows.astype(int), columns.astype(int)]
        assert np.array_equal(entry["colors"], pixels)


def test_a_real_frame_keeps_its_points_and_the_publishers_classes(
    real_frame, real_data, npz, tmp_path
):
    ta.convert(real_frame, tmp_path, to="xmuda", keep_hidden=True)
    (entry,) = entries(tmp_path)
    assert np.array_equal(entry["points"], npz["points"].astype(np.float32))
    stored = np.column_stack([npz["row"], npz["col"]])
    assert entry["points_img"] == pytest.approx(stored.clip(0), abs=1e-3)
    assert (entry["seg_labels"] == 55).mean() < 0.002
    ours, theirs = (next(f.rglob("class_list.json")) for f in (tmp_path, real_data / "a2d2"))
    assert [*json.loads(ours.read_text()).items()] == [*json.loads(theirs.read_text()).items()]


def test_the_points_and_the_calibration_follow_a_view(labelled, tmp_path, caplog):
    dataset = labelled.select(split="xmuda/train", has="lidar")[:1]
    dataset = dataset.cropped(left=90, top=80, width=200, height=150)
    ta.convert(dataset, tmp_path, to="xmuda")
    entry, camera = entries(tmp_path)[0], ta.open(tmp_path)[0].camera
    assert 0 < len(entry["points"]) < len(dataset[0].lidar())
    pixels = camera.project(entry["points"]).uv.clip(0)
    assert camera.size == (200, 150)
    assert pixels[:, ::-1] == pytest.approx(entry["points_img"], abs=0.01)
    assert "resize=(200, 150)" in caplog.text


def test_a_frame_without_points_is_skipped(labelled_folder, tmp_path):
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    keys = ta.open(folder).select(split="xmuda/train", has="lidar").keys()[:2]
    for path in folder.rglob(file_of(folder, keys[0], "lidar", ".npz").name):
        np.savez(path, **{name: array[:0] for name, array in np.load(path).items()})
    report = ta.convert(ta.open(folder)[keys], tmp_path / "out", to="xmuda")
    assert report.skip_reasons == {"has no lidar point in its image": 1}
    assert len(entries(report.out)) == 1
    assert (report.out / "ids.csv").read_text().splitlines()[1:] == [f"0,train,{keys[1]}"]


def test_other_classes_are_refused(labelled, tmp_path):
    with pytest.raises(ta.RequestError, match="merges the classes itself"):
        ta.convert(labelled.relabeled("cityscapes"), tmp_path, to="xmuda")


def test_the_calibration_follows_a_cropped_pack(labelled, tmp_path, caplog):
    dataset = labelled.select(split="xmuda/train", has="lidar")[:1].undistorted()
    dataset = dataset.cropped(left=90, top=80, width=200, height=150)
    ta.convert(dataset, tmp_path / "pack", to="hdf5")
    ta.convert(ta.open(tmp_path / "pack"), tmp_path / "out", to="xmuda")
    (camera,) = json.loads((tmp_path / "out/cams_lidars.json").read_text())["cameras"].values()
    assert camera["Resolution"] == [200, 150] and "resize=(200, 150)" in caplog.text
    assert camera["CamMatrix"] == pytest.approx(dataset[0].camera.matrix)


def test_frames_in_no_split_cause_a_warning(labelled, tmp_path, caplog):
    ta.convert(labelled.select(scene="20181107_133258"), tmp_path, to="xmuda")
    assert len(entries(tmp_path, "other")) == 1 and "no split for 1 of" in caplog.text
