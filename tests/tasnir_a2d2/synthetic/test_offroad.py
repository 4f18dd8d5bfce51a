import tomllib

import cv2
import numpy as np
import pytest

from tasnir_a2d2.synthetic import write_offroad

ASPHALT, BUSH, TREE_CROWN, SKY, CAMOUFLAGE, POLE = 0, 4, 9, 16, 17, 18


@pytest.fixture(scope="module")
def pixels(tmp_path_factory):
    folder = write_offroad(tmp_path_factory.mktemp("offroad"), frames=(4, 1, 1), size=(200, 80))
    patterns = tomllib.loads((folder / "dataset.toml").read_text())
    assert patterns.pop("taxonomy") == "tas500"
    return {
        kind: np.stack(
            [cv2.imread(str(p), -1) for p in sorted(folder.glob(pattern.format(split="*", id="*")))]
        )
        for kind, pattern in patterns.items()
    }


def test_pairs_are_aligned_and_have_table_two_s_classes(pixels):
    assert pixels["image"].shape == (6, 80, 200, 3)
    assert pixels["nir"].shape == pixels["label"].shape == (6, 80, 200)
    assert {0, 1, 2, 6, 7, 4, 9, 10, 5, SKY, POLE} <= set(np.unique(pixels["label"]))


def test_infrared_tells_leaves_from_what_only_looks_like_them(pixels):
    nir, red = pixels["nir"].astype(float), pixels["image"][..., 2].astype(float)

    def median(values, class_id):
        return np.median(values[pixels["label"] == class_id], axis=0)

    ndvi = (nir - red) / (nir + red)
    assert min(median(ndvi, BUSH), median(ndvi, TREE_CROWN)) > 0.2
    assert max(median(ndvi, ASPHALT), median(ndvi, CAMOUFLAGE)) < 0
    assert median(ndvi, SKY) < -0.2
    assert median(pixels["image"], BUSH) == pytest.approx(
        median(pixels["image"], CAMOUFLAGE), abs=15
    )
