"""Stages for a model that is known only by its logits. None of this needs torch."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from scipy.special import softmax

import tasnir_a2d2 as ta
from tests.support import ROOT


def by_color(sample):
    """A model that finds the soil, and guesses between grass and bush."""
    green = (sample.image()[..., 1].astype(np.float32) - sample.image()[..., 0]) / 20
    return np.array([-green, green + 0.1, green])


def exposed(nir, gain):
    return (nir * float(gain)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def found(field, tmp_path_factory):
    return ta.benchmark(field, tmp_path_factory.mktemp("any"), logits=by_color)


@pytest.fixture(scope="module")
def stages(found):
    return ta.baselines.load_stages(found.out)


@pytest.fixture
def folder(field, tmp_path):
    for sample in field:
        (file := tmp_path / f"logits/{sample.key}.npy").parent.mkdir(exist_ok=True, parents=True)
        np.save(file, by_color(sample))
    return tmp_path / "logits"


def test_the_first_lines_say_that_nir_helps(found):
    assert found.rows["best"].miou > 95 > 75 > found.rows["control"].miou
    assert "Does NIR help? Yes." in str(found)[:300]
    by_gain = {each.gain: each.miou for each in found.results[0].nir.exposure}
    assert by_gain[0.35]["best"] > 95
    assert sorted(by_gain[0.35].values())[1] < 80  # the network, and the paper's row


def test_nir_without_information_is_not_said_to_help(write_field, tmp_path):
    data, random = write_field(tmp_path / "data", (0, 2, 4)), np.random.default_rng(0)
    for file in data.glob("*/*_nir.png"):
        cv2.imwrite(str(file), random.integers(60, 200, (32, 48), np.uint8))
    found = ta.benchmark(ta.open(data), tmp_path / "out", logits=by_color)
    assert "Does NIR help? Yes" not in str(found)


def test_a_folder_and_arrays_give_the_same_without_torch(
    found, field, field_folder, folder, stages
):
    script = """
import sys
sys.modules.update(torch=None)
import tasnir_a2d2 as ta
data, logits = ta.open(sys.argv[1]), sys.argv[2]
ta.benchmark(data, logits + "-results", logits=logits)
ta.predict(data, logits + "-masks", logits=logits, stages_from=logits + "-results", split="test")
"""
    subprocess.run([sys.executable, "-c", script, field_folder, folder], cwd=ROOT, check=True)
    rows = json.loads(folder.with_name("logits-results").joinpath("results.json").read_text())
    assert [row["miou"] for row in rows["rows"]] == [row.miou for row in found.rows.values()]
    stored = field["test/001"]
    sample = ta.Sample.from_arrays(stored.image(), stored.nir())
    mask = cv2.imread(f"{folder}-masks/masks/test/001.png", cv2.IMREAD_GRAYSCALE)
    assert (mask == stages.labels(sample, by_color(sample))).all()


def test_labels_are_the_most_probable_classes_in_every_row(field, stages):
    logits = by_color(sample := field["test/000"])
    for row in stages.rows:
        labels = stages.labels(sample, logits, row)
        assert (labels == stages.probabilities(sample, logits, row).argmax(0)).all()
        assert (labels == stages.labels(sample, softmax(logits, 0)[None], row)).mean() > 0.99


@pytest.mark.parametrize("row", ["lts+evidence", "lts+evidence+tuned-crf"])
@pytest.mark.parametrize("gain", [0, 100])
def test_unusable_nir_gives_the_networks_labels(field, stages, row, gain):
    sample = ta.Sample.from_arrays(field[0].image(), exposed(field[0].nir(), gain))
    assert (stages.labels(sample, by_color(sample), row) == by_color(sample).argmax(0)).all()


def test_stages_run_at_their_own_scale(field, stages):
    sample, row = field["test/000"], "lts+ndvi+crf-ndvi"
    logits = by_color(sample)
    expected = stages.probabilities(sample, logits, row)
    large = logits.repeat(3, 1).repeat(3, 2)
    pixels = (each.repeat(3, 0).repeat(3, 1) for each in (sample.image(), sample.nir()))
    for other in sample.resized(width=144, height=96), ta.Sample.from_arrays(*pixels):
        found = stages.probabilities(other, large, row)[:, 1::3, 1::3]
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.zeros((32, 48, 3), "f4"), "classes first"),
        (np.zeros((3, 34, 50), "f4"), "undo any padding"),
        (np.zeros((2, 32, 48), "f4"), "for 3 classes"),
        (np.zeros((32, 48), "u1"), "floating-point"),
        (np.array([{}]), "cannot be read"),
    ],
)
def test_a_bad_file_is_named(field, folder, tmp_path, values, cause):
    np.save(folder / "val/000.npy", values)
    with pytest.raises(ta.DataError, match=rf"000\.npy.*{cause}"):
        ta.benchmark(field, tmp_path / "out", logits=folder)


def test_wrong_calls(found, field, folder, tmp_path):
    with pytest.raises(ta.RequestError, match="holds results for other"):
        ta.benchmark(field, found.out, logits=lambda sample: -by_color(sample))
    with pytest.raises(ta.RequestError, match="either --checkpoint or --logits"):
        ta.benchmark(field, tmp_path / "out")
    (folder / "test/002.npy").unlink()
    with pytest.raises(ta.MissingError, match="no logits file for test/002"):
        ta.benchmark(field, tmp_path / "out", logits=folder)
