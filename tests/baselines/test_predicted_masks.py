"""Another tool's masks are read rightly, or the trouble is named."""

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.baselines.support import write_masks

BLACK, WHITE, RED = [0, 0, 0], [255, 255, 255], [128, 0, 0]


@pytest.fixture
def frames(write_frames):
    return ta.open(write_frames(["train/0", "test/1", "test/2"], folders="{split}/"))


@pytest.fixture
def miou(frames, tmp_path):
    def score(picture, frames=frames):
        masks = write_masks(tmp_path / "masks", frames, picture=picture)
        return ta.evaluate(frames, predictions=masks).miou

    return score


def paletted(indices, colors):
    picture = Image.fromarray(indices)
    picture.putpalette(np.uint8(colors).tobytes())
    return picture


TWO_CLASS_FORMS = {
    "0 and 255": lambda ids: Image.fromarray(ids * 255),
    "rgb": lambda ids: Image.fromarray(ids * 255).convert("RGB"),
    "rgba": lambda ids: Image.fromarray(ids * 255).convert("RGBA"),
    "16 bits": lambda ids: Image.fromarray(ids.astype(np.uint16) * 255),
    "1 bit": lambda ids: Image.fromarray(ids > 0),
    "grey palette": lambda ids: Image.fromarray(ids * 255).convert("P"),
    "black and white": lambda ids: paletted(ids, [BLACK, WHITE]),
    "white and black": lambda ids: paletted(1 - ids, [WHITE, BLACK]),
    "black and red": lambda ids: paletted(ids, [BLACK, RED]),
}


@pytest.mark.parametrize("form", TWO_CLASS_FORMS)
def test_two_classes_as_tools_save_them(miou, form, caplog):
    assert miou(TWO_CLASS_FORMS[form]) == 100
    assert set(caplog.messages) <= {
        "The masks hold only 0 and 255. They are read as soil and plant."
    }


def test_white_is_the_class_of_that_colour(miou, frames):
    white_first = frames.relabeled(ta.Taxonomy("own", ("plant", "soil"), (WHITE, BLACK)))
    assert miou(lambda ids: Image.fromarray((1 - ids) * 255), white_first) == 100


def test_255_beside_class_ids_is_a_miss_and_is_named(frames, tmp_path, caplog):
    masks = write_masks(tmp_path / "masks", frames)
    Image.fromarray(frames["test/1"].label() * 255).save(masks / "test/1.png")
    assert ta.evaluate(frames, predictions=masks).iou == {"soil": 100, "plant": 50}
    assert "no class to 144 of 1,536" in caplog.text


def test_renumbered_palettes_are_refused(miou, frames, tmp_path):
    with pytest.raises(ta.DataError, match="black at index 1, which may mean soil or plant"):
        miou(lambda ids: paletted(1 - ids, [RED, BLACK]))
    paletted(frames["test/1"].label(), [BLACK, RED]).save(tmp_path / "masks/test/1.png")
    with pytest.raises(ta.DataError, match=r"2\.png: gives the index of soil another colour"):
        ta.evaluate(frames, predictions=tmp_path / "masks")


def test_files_of_no_frame_are_named(frames, tmp_path, caplog):
    masks = write_masks(tmp_path / "masks", frames)
    for name in "README.md", ".DS_Store", "test/._1.png":
        (masks / name).touch()
    ta.evaluate(frames, predictions=masks, limit=1)
    assert not caplog.messages
    for name in "test/3.png", "test/1 (1).png", "test/2.npy":
        (masks / name).touch()
    assert ta.evaluate(frames, predictions=masks).miou == 100
    [message] = caplog.messages
    assert "3 files matched to no frame" in message and "1 (1).png" in message


def test_two_masks_for_one_frame_are_an_error(frames, tmp_path):
    (write_masks(tmp_path / "masks", frames) / "test_1.png").touch()
    with pytest.raises(ta.MissingError, match=r"several masks \(test/1.png, test_1.png\)"):
        ta.evaluate(frames, predictions=tmp_path / "masks")
