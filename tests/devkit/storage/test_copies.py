"""Several files of one name. Each case runs with the wrong copy first and last by the alphabet."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from devkit.datasets.a2d2 import copies
from tests.support import IMAGE_KEY, edit_npz, file_of, path_of

ROOT, SCENE = "camera_lidar_semantic", IMAGE_KEY.partition("/")[0]
IMAGE, LABEL = (path_of(IMAGE_KEY, kind, ".png") for kind in ("camera", "label"))
BUS_NAMES = "bus/20181107133258_bus_signals.json", "bus_signals_20181107133258.json"
pytestmark = pytest.mark.parametrize("other", ["aaa", "zzz"])


@pytest.fixture
def put(data, tmp_path):
    """Saves a published picture under another path, with its bytes unless something changes."""

    def save(source, path, mirrored=False):
        (target := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.open(data / ROOT / source)
        if mirrored:
            picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(target)
        elif target.suffix == ".jpg":
            picture.save(target, quality=90)
        else:
            shutil.copy(data / ROOT / source, target)
        return target

    return save


@pytest.fixture
def true(data):
    return ta.open(data)[IMAGE_KEY]


def write_bus(path, speed):
    path.parent.mkdir(parents=True, exist_ok=True)
    signal = {"unit": "Unit_KiloMeterPerHour", "values": [[10, speed], [20, speed]]}
    path.write_text(json.dumps({"vehicle_speed": signal}) + " " * 100_000)
    return path


@pytest.mark.parametrize(
    ("published", "copy"),
    [
        (f"{ROOT}/{LABEL}", f"{{}}/{ROOT}/{LABEL}"),
        (f"{ROOT}/{LABEL}", f"{ROOT}/{{}}/{LABEL}"),
        (f"{ROOT}/{LABEL}", f"{ROOT}/{LABEL.parent}/{{}}/{LABEL.name}"),
        (f"{ROOT}/{LABEL}", f"{ROOT}_bboxes/{LABEL}"),
        (f"{ROOT}_bboxes/{LABEL}", f"{{}}/{ROOT}/{LABEL}"),
        (f"deep/down/{ROOT}/{LABEL}", f"{{}}/{LABEL}"),
        (f"renamed/{LABEL}", f"{{}}/{LABEL.name}"),
        (f"{LABEL}", f"{{}}/{LABEL}"),
    ],
)
def test_the_published_place_wins_with_a_warning(
    put, true, tmp_path, caplog, other, published, copy
):
    original, edited = put(LABEL, published), put(LABEL, copy.format(other), mirrored=True)
    dataset = ta.open(tmp_path)
    np.testing.assert_array_equal(dataset[0].label(), true.label())
    [warning] = caplog.messages
    assert warning.startswith("Not read: 1 file with")
    assert f"such as {edited}. {original} is read instead" in warning
    assert {"copy", "unread"} <= {finding.kind for finding in ta.check(dataset).findings}


def test_the_source_named_first_wins(put, true, tmp_path, other):
    put(LABEL, f"{ROOT}/{LABEL}")
    edited = put(LABEL, f"{other}/{LABEL.name}", mirrored=True).parent
    np.testing.assert_array_equal(ta.open(edited, tmp_path)[0].label(), true.label()[:, ::-1])
    np.testing.assert_array_equal(ta.open(tmp_path, edited)[0].label(), true.label())


@pytest.mark.parametrize("inside", [LABEL.name, f"{ROOT}/{LABEL}"])
@pytest.mark.parametrize("as_tars", [False, True])
def test_equal_places_give_an_error_with_both(put, true, tmp_path, caplog, other, inside, as_tars):
    put(LABEL, f"mine/{inside}"), put(LABEL, f"{other}/{inside}", mirrored=True)
    for name in ("mine", other) * as_tars:
        shutil.make_archive(tmp_path / name, "tar", tmp_path / name)
        shutil.rmtree(tmp_path / name)
    with pytest.raises(ta.DataError, match="differs from") as error:
        ta.open(tmp_path)[0].label()
    for text in str(error.value), caplog.text:
        assert all(f"{tmp_path}/{name}" in text for name in ("mine", other))
    (tmp_path / ".a2d2ignore").write_text(f"{other}*")
    np.testing.assert_array_equal(ta.open(tmp_path)[0].label(), true.label())


def test_identical_copies_are_one_file(put, true, tmp_path, caplog, other):
    put(IMAGE, f"mine/{IMAGE.name}"), put(IMAGE, f"{other}/{IMAGE.name}")
    np.testing.assert_array_equal(ta.open(tmp_path)[0].image(), true.image())
    assert not caplog.messages


def test_a_cloud_that_was_edited_at_equal_size(data, tmp_path, other):
    source = file_of(data, IMAGE_KEY, "lidar", ".npz")
    for name, shift in ("mine", 0), (other, 1):
        (tmp_path / name).mkdir()
        path = shutil.copy(source, tmp_path / name)
        edit_npz(path, lambda f, s=shift: f.update(points=f["points"] + s, pad=np.zeros(100_000)))
    assert len({path.stat().st_size for path in tmp_path.rglob("*.npz")}) == 1
    with pytest.raises(ta.DataError, match="differs from"):
        ta.open(tmp_path)[0].lidar()


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_mask_that_is_named_as_the_image_loses(put, tmp_path, caplog, other, suffix):
    photograph = put(IMAGE, f"images/{IMAGE.stem}{suffix}")
    mask = put(LABEL, f"{other}/{IMAGE.name}")
    assert ta.open(tmp_path)[0].encoded() == photograph.read_bytes()
    assert f"such as {mask}. {photograph} is read instead" in caplog.text


@pytest.mark.parametrize("folder", [f"{ROOT}/{IMAGE.parent}", "images"])
def test_a_png_wins_over_the_jpeg_made_from_it(put, true, tmp_path, caplog, other, folder):
    put(IMAGE, f"{folder}/{IMAGE.name}")
    jpeg = put(IMAGE, f"{other if folder == 'images' else folder}/{IMAGE.stem}.jpg")
    np.testing.assert_array_equal(ta.open(tmp_path)[0].image(), true.image())
    assert f"such as {jpeg}." in caplog.text


def test_a_jpeg_of_another_picture_is_ambiguous(put, tmp_path, other):
    put(IMAGE, f"images/{IMAGE.name}", mirrored=True), put(IMAGE, f"{other}/{IMAGE.stem}.jpg")
    with pytest.raises(ta.DataError, match="differs from"):
        ta.open(tmp_path)[0].image()


@pytest.mark.parametrize("name", BUS_NAMES)
def test_bus_files(put, tmp_path, caplog, other, name):
    put(LABEL, f"{ROOT}/{LABEL}")
    published = write_bus(tmp_path / f"{ROOT}_bus/{SCENE}/{name}", 36)
    copy = write_bus(tmp_path / other / BUS_NAMES[1], 108)
    assert ta.open(tmp_path).drive().bus["vehicle_speed"].at(15) == pytest.approx(10)
    assert f"such as {copy}." in caplog.text
    published.rename(tmp_path / published.name)
    write_bus(copy, 72)  # of the same size, and different only at its start
    with pytest.raises(ta.DataError, match="differs from"):
        _ = ta.open(tmp_path).drive().bus


def test_opening_compares_a_sample_and_check_all(tmp_path, monkeypatch, caplog, other):
    for root in ROOT, f"{other}/{ROOT}":
        (folder := tmp_path / root / LABEL.parent).mkdir(parents=True)
        for number in range(1000):
            (folder / f"{LABEL.name[:-13]}{number:09d}.png").write_text(root * (number % 2))
    compared, differ = [], copies.differ
    monkeypatch.setattr(copies, "differ", lambda *a, **k: compared.append(a) or differ(*a, **k))
    dataset = ta.open(tmp_path)
    assert 100 < len(compared) < 200
    assert "1,000 files with" in caplog.text
    assert f"of {len(compared)} compared" in caplog.text
    compared.clear()
    assert [sample.timestamp_us for sample in dataset[:3]] == [None] * 3
    with pytest.raises(ta.DataError, match="is empty"):
        dataset[0].label()
    assert not compared
    findings = ta.check(dataset[:6], workers=1).findings
    assert [f.key[-2:] for f in findings if f.kind == "copy"] == ["/1", "/3", "/5"]
