import numpy as np
import pytest
from PIL import Image

from devkit.formats import images

NAMES = 'classes = ["a", "b", "c"]'
TAS500 = 'taxonomy = "tas500"'
COLORS = np.uint8([[192, 192, 192], [105, 105, 105], [160, 82, 45]])
VOC = [[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0], [0, 0, 128], [128, 0, 128]]


def describe(folder, settings, **files):
    folder.write("1.png", folder.rgb)
    lines = ['image = "{id}.png"', *(f'{role} = "{{id}}_{role}.*"' for role in files), settings]
    folder.write("dataset.toml", "\n".join(lines))
    for role, content in files.items():
        folder.write(f"1_{role}.png", content)


def indexed(indices, palette):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    return image


@pytest.mark.parametrize(
    ("settings", "save"),
    [
        (NAMES, lambda ids: ids.astype(np.uint16)),
        (NAMES, lambda ids: np.dstack([ids] * 3)),
        (TAS500, lambda ids: np.dstack([ids] * 3)),
        (NAMES, lambda ids: Image.fromarray(ids).convert("LA")),
        (NAMES, lambda ids: Image.fromarray(ids).convert("RGBA")),
        (NAMES, lambda ids: indexed(ids, VOC)),
        (TAS500, lambda ids: indexed(ids, VOC)),
        (NAMES, lambda ids: indexed(2 - ids, [[2] * 3, [1] * 3, [0] * 3])),
        (TAS500, lambda ids: indexed(2 - ids, COLORS[::-1])),
        (TAS500, lambda ids: COLORS[ids]),
        (TAS500, lambda ids: Image.fromarray(COLORS[ids]).convert("RGBA")),
        ("classes = {a = 0, b = 100, c = 255}", lambda ids: np.uint8([0, 100, 255])[ids]),
        ("classes = {a = 7, b = 1000, c = 3}", lambda ids: np.uint16([7, 1000, 3])[ids]),
        ('[classes]\na = "#000000"\nb = "#800000"\nc = "008000"', lambda ids: np.uint8(VOC)[ids]),
    ],
)
def test_every_form_of_label_gives_the_ids(folder, settings, save):
    describe(folder, settings, label=save(folder.ids))
    label = folder.open()[0].label()
    assert label.dtype == np.uint8
    assert np.array_equal(label, folder.ids)


def test_grey_colours_are_not_taken_for_ids(folder):
    describe(folder, TAS500, label=np.uint8([[192] * 3, [105] * 3, [0] * 3])[folder.ids])
    assert np.array_equal(folder.open()[0].label(), np.uint8([0, 1, 255])[folder.ids])


def test_one_bit_masks(folder):
    describe(folder, 'classes = ["a", "b"]', label=folder.ids == 2)
    assert np.array_equal(folder.open()[0].label(), folder.ids == 2)


def test_ignored_and_transparent_pixels(folder):
    alpha = np.uint8([0, 255, 255])[folder.ids]
    describe(
        folder, NAMES + "\nignore = [9]", label=np.dstack([np.uint8([77, 1, 9])[folder.ids], alpha])
    )
    assert np.array_equal(folder.open()[0].label(), np.uint8([255, 1, 255])[folder.ids])


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda ids: ids * 20, "23 classes: 40"),
        (lambda ids: (COLORS + 1)[ids], "#c1c1c1"),
    ],
)
def test_unknown_values_print_a_description(folder, save, cause):
    describe(folder, TAS500, label=save(folder.ids))
    message = folder.error(lambda dataset: dataset[0].label())
    assert all(part in message for part in ("1_label.png", cause, 'label = "{id}_label.*"'))


def test_labels_that_cannot_be_right(folder):
    describe(folder, NAMES, label=folder.ids[:12])
    assert "is 32x12, but its image is 32x24" in folder.error(lambda ds: ds[0].label())
    folder.write("1_label.png", folder.ids, format="JPEG")
    assert "is a JPEG" in folder.error(lambda ds: ds[0].label())


def test_a_damaged_file_fails_only_its_frame(folder):
    folder.frames("vis/{id}.png", "nir/{id}.png")
    folder.write("nir/1.png", b"")
    assert np.array_equal(folder.open()[1].nir(), folder.nir)
    assert "nir/1.png: is empty" in folder.error(lambda ds: ds[0].nir())


def test_labels_of_32_bits(folder):
    folder.frames("{id}_rgb.png", ids=["1", "2"])
    folder.write("1_gt.tif", folder.ids.astype(np.int32))
    folder.write("2_gt.tif", folder.ids.astype(np.int32) - 1)
    assert np.array_equal(folder.open(classes="tas500")[0].label(), folder.ids)
    assert "outside 0 to 65535" in folder.error(lambda ds: ds[1].label(), classes="tas500")


def test_each_header_of_a_frame_is_parsed_once(folder, monkeypatch):
    folder.frames("rgb/{id}.jpg", label="labels/{id}.png")
    first, second = folder.open(classes=["a", "b", "c"])
    first.label()  # the first label also probes the folder's palettes
    parsed, parse = [], images._parse_header
    monkeypatch.setattr(
        images,
        "_parse_header",
        lambda stream, file: parsed.append(file.path) or parse(stream, file),
    )
    second.image(), second.label()
    assert parsed == ["rgb/2.jpg", "labels/2.png"]
