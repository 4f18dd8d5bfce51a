import pickle

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta

RGB = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
NIR = np.full((8, 12), 200, np.uint8)
LABEL = np.tile([0, 1, 255], (8, 4))


def test_a_sample_gives_back_its_arrays_and_what_follows_from_them():
    sample = ta.Sample.from_arrays(image=RGB, nir=NIR, label=LABEL, taxonomy=["soil", "plant"])
    sample = pickle.loads(pickle.dumps(sample))
    assert (sample.modalities, sample.size) == (("image", "nir", "label"), (12, 8))
    np.testing.assert_array_equal(sample.image(), RGB)
    np.testing.assert_array_equal(sample.label(), LABEL.astype(np.uint8), strict=True)
    red = RGB[..., 0].astype(float)
    np.testing.assert_allclose(sample.ndvi(), (200 - red) / (200 + red), atol=1e-6)


def test_views_and_a_smaller_nir_image_work():
    sample = ta.Sample.from_arrays(RGB, nir=NIR[::2, ::2], label=LABEL, taxonomy="a2d2-38")
    np.testing.assert_array_equal(sample.nir(), NIR)
    half = cv2.resize(RGB, (6, 4), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(sample.resized(width=6, height=4).image(), half)
    assert sample.relabeled("cityscapes").taxonomy.name == "cityscapes"


def test_a_sample_shares_no_memory_with_its_caller():
    buffer = RGB.copy()
    sample = ta.Sample.from_arrays(buffer[..., ::-1])
    buffer[:] = 0
    sample.image()[:] = 0
    np.testing.assert_array_equal(sample.image(), RGB[..., ::-1])


def test_commands_take_it(tmp_path):
    sample = ta.Sample.from_arrays(RGB, nir=NIR, label=LABEL, taxonomy=["soil", "plant"])
    ta.convert(sample, tmp_path, to="hdf5")
    np.testing.assert_array_equal(ta.open(tmp_path)[0].label(), LABEL)
    assert ta.draw.sheet(sample).any()
    with pytest.raises(ta.MissingError, match="has no calibration"):
        _ = sample.camera


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": RGB / 255}, "image must be uint8 or uint16, not float64"),
        ({"image": RGB.transpose(2, 0, 1)}, r"not \(3, 8, 12\)"),
        ({"nir": RGB}, r"nir must have the shape \(H, W\)"),
        ({"nir": NIR.T}, "another aspect ratio"),
        ({"label": LABEL}, "needs a taxonomy"),
        ({"label": LABEL[1:], "taxonomy": ["a", "b"]}, r"in the shape \(8, 12\)"),
        ({"label": LABEL, "taxonomy": ["a"]}, "has the id 1"),
        ({"label": LABEL - 1, "taxonomy": ["a", "b"]}, "has the id -1"),
    ],
)
def test_wrong_arrays_are_refused(arguments, message):
    with pytest.raises(ta.RequestError, match=message):
        ta.Sample.from_arrays(**{"image": RGB} | arguments)
