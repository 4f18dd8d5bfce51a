"""Damaged files name themselves and the cause. Files that were only re-saved read as before."""

import json
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY, LIDAR_KEY, edit_json, edit_npz, file_of

FILES = {
    "image": (IMAGE_KEY, "camera", ".png"),
    "label": (IMAGE_KEY, "label", ".png"),
    "lidar": (LIDAR_KEY, "lidar", ".npz"),
    "boxes": (LIDAR_KEY, "label3D", ".json"),
}


def read(folder, modality):
    return getattr(ta.open(folder)[FILES[modality][0]], modality)()


def assert_blamed(folder, modality, cause):
    with pytest.raises(ta.DataError, match=cause) as error:
        read(folder, modality)
    assert file_of(folder, *FILES[modality]).name in str(error.value)


@pytest.mark.parametrize("share", [0, 0.001, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("modality", FILES)
def test_cut_off_files(incomplete_copy, modality, share):
    path = file_of(incomplete_copy, *FILES[modality])
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    assert_blamed(incomplete_copy, modality, "cannot be read|is empty|cut off")


def test_an_unknown_colour(incomplete_copy):
    path = file_of(incomplete_copy, *FILES["label"])
    pixels = np.array(Image.open(path))
    pixels[175, 30:33] = 1, 2, 3
    Image.fromarray(pixels).save(path)
    assert_blamed(incomplete_copy, "label", r"#010203 at \(30, 175\), and 3 pixels")


@pytest.mark.parametrize("calibrated", [True, False])
def test_a_wrong_size(incomplete_copy, calibrated):
    if not calibrated:
        (incomplete_copy / "cams_lidars.json").unlink()
    path = file_of(incomplete_copy, *FILES["label"])
    Image.open(path).resize((960, 604), Image.Resampling.NEAREST).save(path)
    assert_blamed(incomplete_copy, "label", "960x604, but .* 480x302")


def test_sizes_past_the_limits_are_refused_from_the_header(incomplete_copy):
    path = file_of(incomplete_copy, *FILES["image"])
    content = path.read_bytes()
    path.write_bytes(content[:16] + struct.pack(">II", 90_000, 90_000) + content[24:])
    assert_blamed(incomplete_copy, "image", "limit is 64,000,000")
    path = file_of(incomplete_copy, *FILES["lidar"])
    with zipfile.ZipFile(path, "w") as archive, archive.open("points.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**10, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    assert_blamed(incomplete_copy, "lidar", "limit is")
    with file_of(incomplete_copy, *FILES["boxes"]).open("ab") as stream:
        stream.truncate(20 << 20)
    assert_blamed(incomplete_copy, "boxes", "limit is")


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_labels_saved_again_with_alpha_or_a_palette(incomplete, incomplete_copy, mode):
    path = file_of(incomplete_copy, *FILES["label"])
    Image.open(path).convert(mode, palette=Image.Palette.ADAPTIVE).save(path)
    np.testing.assert_array_equal(read(incomplete_copy, "label"), incomplete[IMAGE_KEY].label())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f.update(timestamp=f["timestamp"].astype("f4")), "saved as float32"),
        (lambda f: f.update(timestamp=f["timestamp"].astype("u4")), "saved as uint32"),
        (lambda f: [f.pop("points"), f.pop("row")], "lacks the key 'points'"),
        (lambda f: f.update(lidar_id=f["lidar_id"][:9]), "9 values of 'lidar_id'"),
        (lambda f: f.update(points=f["points"].T), "shape"),
        (lambda f: f.update(points=f["points"] * np.nan), "NaN"),
        (lambda f: f.update(points=f["points"].astype(object)), "no pickle"),
    ],
)
def test_a_wrong_npz(incomplete_copy, change, cause):
    edit_npz(file_of(incomplete_copy, *FILES["lidar"]), change)
    assert_blamed(incomplete_copy, "lidar", cause)


@pytest.mark.parametrize("lost", [["row", "col", "depth", "distance", "azimuth"], ["points"]])
@pytest.mark.parametrize("data", ["incomplete_copy", "real_copy"])
def test_fields_that_can_be_recomputed_may_be_absent(request, data, lost):
    folder = request.getfixturevalue(data)
    stored = np.load(file_of(folder, *FILES["lidar"]))["points"]
    edit_npz(file_of(folder, *FILES["lidar"]), lambda fields: [*map(fields.pop, lost)])
    np.testing.assert_allclose(read(folder, "lidar").xyz, stored)


@pytest.mark.parametrize("no_boxes", ["{}", "[]"])
def test_empty_clouds_and_box_files_are_valid(incomplete_copy, no_boxes):
    edit_npz(file_of(incomplete_copy, *FILES["lidar"]), lambda f: f.update(dict.fromkeys(f, ())))
    file_of(incomplete_copy, *FILES["boxes"]).write_text(no_boxes)
    sample = ta.open(incomplete_copy)[LIDAR_KEY]
    assert (len(sample.lidar("vehicle")), sample.boxes(), sample.depth().any()) == (0, [], False)
    assert ta.draw.sheet(sample).ndim == 3


@pytest.mark.parametrize("typed", ["vansuv", "VANSUV"])
def test_a_box_class_is_corrected_where_only_the_case_differs(incomplete_copy, typed):
    path = file_of(incomplete_copy, *FILES["boxes"])
    edit_json(path, lambda boxes: boxes["box_0"].update({"class": typed}))
    assert read(incomplete_copy, "boxes")[0].category == "VanSUV"


@pytest.mark.parametrize(("typed", "nearest"), [("Van", "VanSUV"), ("cars", "Car")])
def test_another_box_class_is_refused_with_the_nearest(incomplete_copy, typed, nearest):
    path = file_of(incomplete_copy, *FILES["boxes"])
    edit_json(path, lambda boxes: boxes["box_0"].update({"class": typed}))
    assert_blamed(incomplete_copy, "boxes", f"'{typed}'. The nearest is '{nearest}'")


def test_a_box_without_its_size(incomplete_copy):
    edit_json(file_of(incomplete_copy, *FILES["boxes"]), lambda boxes: boxes["box_2"].pop("size"))
    assert_blamed(incomplete_copy, "boxes", "`size`")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda camera: camera.pop("CamMatrix"), "CamMatrix"),
        (lambda camera: camera.update(Lens="Zoom"), "Zoom"),
        (lambda camera: camera.update(Distortion=[[0.1]]), "Distortion"),
        (lambda camera: camera.update(CamMatrix=[[0, 0, 0]] * 3), "CamMatrix"),
        (lambda camera: camera["view"].update({"x-axis": [0, 0, 0]}), "x-axis"),
        (lambda camera: camera["view"].update(origin=[float("nan"), 0, 0]), "origin"),
    ],
)
def test_a_broken_calibration(incomplete_copy, change, cause):
    edit_json(incomplete_copy / "cams_lidars.json", lambda rig: change(rig["cameras"]["side_left"]))
    with pytest.raises(ta.DataError, match=rf"cams_lidars\.json.*side_left.*{cause}"):
        ta.open(incomplete_copy)[LIDAR_KEY].depth()


def test_two_calibrations_must_agree(incomplete, incomplete_copy):
    second = incomplete_copy / "camera_lidar_semantic/cams_lidars.json"
    second.write_bytes((incomplete_copy / "cams_lidars.json").read_bytes())
    assert ta.open(incomplete_copy).rig == incomplete.rig
    edit_json(second, lambda rig: rig["lidars"]["rear_left"]["view"].update(origin=[0, 0, 0]))
    with pytest.raises(ta.DataError, match="differs from"):
        _ = ta.open(incomplete_copy).rig


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(incomplete, incomplete_copy, encoding):
    for path in incomplete_copy.rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2).replace("Telecam", "WIDE-ANGLE")
        path.write_text(text, encoding, newline="\r\n")
    assert ta.open(incomplete_copy).rig == incomplete.rig
    assert len(read(incomplete_copy, "boxes")) == len(incomplete[LIDAR_KEY].boxes()) > 0
