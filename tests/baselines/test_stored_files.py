"""Checkpoints, saved states and fitted stages: damage is noticed, and old files open.

Release 0.1.0 wrote `stored/version_1_runs.zip`: tiny frames, a finished run with its stages, and
the same run killed after step 2 of 4. It also wrote `version_1_results.json` for that run, here
with relative paths. Never write these, or `with_checksum.safetensors`, anew.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tasnir_a2d2 as ta
from baselines.checkpoint import encode_checkpoint, read_checkpoint
from baselines.postprocess.stages import encode_stages, stages_file

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def old(tmp_path, monkeypatch):
    """The frames of the archive, which is unpacked into the working folder."""
    shutil.unpack_archive(STORED / "version_1_runs.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return ta.open("data")


@pytest.fixture
def killed(old):
    """The killed run, as this release would have saved it."""
    for file in Path("killed").glob("*.safetensors"):
        file.write_bytes(encode_checkpoint(*read_checkpoint(file)[::-1]))
    return Path("killed")


def resume(frames):
    return ta.train(frames, "killed", recipe="recipe.toml", device="cpu")


def assert_resumes_to_the_finished_run(frames):
    assert resume(frames).card.step == 4
    torch.testing.assert_close(
        *(load_file(f"{n}/model.safetensors") for n in ("killed", "finished"))
    )


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1 << place % 8
    file.unlink()  # earlier results may still map the file
    file.write_bytes(content)


def test_a_killed_run_of_the_first_release_resumes(old):
    assert_resumes_to_the_finished_run(old)


def test_stages_of_the_first_release_give_their_stored_result(old):
    run = ta.baselines.load_run("finished", trust_model=True, precision="fp32", device="cpu")
    sample, stages = old["test/4"], ta.baselines.load_stages(run)
    found = stages.probabilities(sample, run.logits(sample), "lts+ndvi")
    np.testing.assert_allclose(found, np.load("probabilities.npy"), atol=1e-4)


def test_a_benchmark_of_the_first_release_can_be_run_again(old):
    # The stored digest covers the data's absolute path, so it is made from that release's text.
    request = (
        f"(({str(Path('data').resolve())!a},), View(undistort=False, steps=(), taxonomy=None, "
        f"lookup={bytes(range(256))}, chosen=False), (['test/4'], ['val/2', 'val/3']), "
        "['83dda90e8a6b6e69'], "
        "[Settings(score_classes=('soil', 'plant'), fit_frames=20, crf_backend='numba')])"
    )
    stored = json.loads((STORED / "version_1_results.json").read_text())
    stored["request"] = hashlib.sha256(request.encode()).hexdigest()[:16]
    Path("results.json").write_text(json.dumps(stored))
    ta.benchmark(old, ".", checkpoint="finished", trust_model=True, device="cpu")
    found = json.loads(Path("results.json").read_text())
    assert found.keys() > stored.keys()
    assert {row["name"] for row in found["rows"]} >= {row["name"] for row in stored["rows"]}
    for new, row in zip(found["rows"][:6], stored["rows"], strict=False):  # the paper's rows
        assert (new["pipeline"], new["iou"]) == ({**row["pipeline"], "nir": "raw"}, row["iou"])


def test_no_flipped_bit_changes_what_a_checkpoint_gives(tmp_path):
    """A bit in the checksum's own name hides the checksum, and leaves the rest intact."""
    file = Path(shutil.copy(STORED / "with_checksum.safetensors", tmp_path))
    (card, tensors), refused = read_checkpoint(STORED / "version_1.safetensors"), 0
    assert read_checkpoint(file)[0] == card
    for place in range(size := file.stat().st_size):
        flip(file, place)
        try:
            found = read_checkpoint(file)
        except ta.DataError:
            refused += 1
        else:
            assert found[0] == card
            torch.testing.assert_close(found[1], tensors, atol=0, rtol=0)
        flip(file, place)
    assert refused > 0.98 * size


def test_the_checksum_takes_any_tensor_and_survives_saving_again(tmp_path):
    card, _ = read_checkpoint(STORED / "version_1.safetensors")
    tensors = {"a": torch.ones(2, 3).bfloat16().T, "b": torch.tensor(True), "c": torch.ones(0, 2)}
    (file := tmp_path / "ours").write_bytes(encode_checkpoint(tensors, card))
    with safe_open(file, "pt") as opened:
        save_file(load_file(file), tmp_path / "again", opened.metadata() | {"format": "pt"})
    torch.testing.assert_close(read_checkpoint(tmp_path / "again")[1], tensors)


def test_a_damaged_model_is_refused(shapes, small, tmp_path):
    ta.train(shapes, tmp_path, **small)
    flip(tmp_path / "model.safetensors", -8)
    with pytest.raises(ta.DataError, match=r"model\.safetensors: is damaged"):
        ta.evaluate(shapes, tmp_path, trust_model=True)
    with pytest.raises(ta.DataError, match=r"model\.safetensors: is damaged"):
        ta.train(shapes, tmp_path, **small)


def test_resuming_repairs_a_damaged_model(old, killed):
    flip(killed / "model.safetensors", -8)
    assert_resumes_to_the_finished_run(old)


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda file: flip(file, -8), "is damaged"), (os.remove, "is missing")]
)
def test_a_run_without_an_intact_state_keeps_its_model(old, killed, damage, cause):
    model = (killed / "model.safetensors").read_bytes()
    damage(killed / "resume.safetensors")
    with pytest.raises(ta.DataError, match=rf"resume\.safetensors: {cause}"):
        resume(old)
    assert (killed / "model.safetensors").read_bytes() == model


def test_damaged_stages_are_refused(old):
    run = ta.baselines.load_run("finished", trust_model=True)
    (file := stages_file(run)).write_bytes(
        intact := encode_stages(ta.baselines.load_stages(run), run)
    )
    for place in -8, len(intact) // 2, intact.index(b"0.75") + 3:  # a weight, a count and beta
        flip(file, place)
        with pytest.raises(ta.DataError, match=file.name):
            ta.baselines.load_stages(run)
        flip(file, place)
    assert "lts+ndvi" in ta.baselines.load_stages(run).rows


@pytest.mark.skipif(os.name != "posix", reason="needs a pipe")
def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(ta.DataError, match="is a pipe"):
        ta.baselines.load_run(tmp_path)
