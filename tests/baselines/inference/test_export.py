"""ONNX files: `export_model` writes them, and `load_run` runs them without torch."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import onnx
from click.testing import CliRunner

import tasnir_a2d2 as ta
from baselines.inference.int8_loss import divide_frames
from baselines.inference.onnx_backend import onnxruntime
from tasnir_a2d2.cli import main

WITHOUT_TORCH = """
import sys, tasnir_a2d2 as ta
model, data, out = sys.argv[1:]
frames = ta.open(data)
ta.baselines.load_run(model).labels(ta.Sample.from_arrays(frames[0].image()))
ta.predict(frames, out + "/masks", checkpoint=model, split="test", flip=True)
ta.benchmark(frames, out + "/benchmark", checkpoint=model)
print(ta.evaluate(frames, model).miou)
assert not {"torch", "timm", "onnx"} & sys.modules.keys()
"""
PLUG_INS = """
from torch import nn
class Pooling(nn.Conv2d):
    def forward(self, images):
        return super().forward(nn.functional.adaptive_avg_pool2d(images, (3, 5)))
class Branching(nn.Conv2d):
    def forward(self, images):
        return super().forward(images if images.shape[2] > 100 else -images)
def pooling(num_classes, in_channels): return Pooling(in_channels, num_classes, 1)
def branching(num_classes, in_channels): return Branching(in_channels, num_classes, 1)
"""


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return ta.export_model(run, tmp_path_factory.mktemp("exported") / "model.onnx").out


def test_it_gives_the_checkpoints_results_at_any_size_and_depth(run, exported, shapes):
    theirs, ours = (ta.baselines.load_run(f, device="cpu") for f in (run, exported))
    assert (ours.card, ours.checkpoint_digest) == (theirs.card, theirs.digest)
    image = shapes[0].image()
    for pixels in image, image[:1, :1], image.repeat(2, 0).repeat(2, 1), image * np.uint16(200):
        sample = ta.Sample.from_arrays(pixels)
        np.testing.assert_allclose(ours.logits(sample), theirs.logits(sample), atol=1e-3)
        assert (ours.labels(sample) == theirs.labels(sample)).mean() >= 0.999


def test_another_program_needs_only_the_file(exported, shapes):
    onnx.checker.check_model(exported)
    session = onnxruntime.InferenceSession(exported)
    [logits] = session.run(["logits"], {"image": shapes[0].image()[None].astype(np.float32)})
    assert (logits[0].argmax(0) == shapes[0].label()).mean() > 0.85
    classes = session.get_modelmeta().custom_metadata_map["classes"]
    assert json.loads(classes) == ["water", "grass", "brick"]
    assert b"site-packages" not in exported.read_bytes()


def test_the_commands_never_import_torch(run, exported, shapes, shapes_folder, tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH, shutil.copy(exported, tmp_path), shapes_folder]
    miou = subprocess.check_output([*command, tmp_path])
    assert float(miou) == pytest.approx(ta.evaluate(shapes, run, device="cpu").miou, abs=0.05)


def test_training_frames_are_still_refused(exported, shapes):
    with pytest.raises(ta.RequestError, match="was trained on"):
        ta.evaluate(shapes, exported, split="train")


def test_int8_reports_its_loss_and_takes_the_stages_along(run, shapes, shapes_folder, tmp_path):
    copy, file = shutil.copytree(run.out, tmp_path / "run"), tmp_path / "robot/int8.onnx"
    ta.benchmark(shapes, tmp_path / "benchmark", checkpoint=copy)
    line = ["export-model", copy, "-o", file, "--int8", shapes_folder]
    printed = CliRunner().invoke(main, list(map(str, line)), catch_exceptions=False).output
    fp32, int8 = (ta.evaluate(shapes, f, split="val", device="cpu").miou for f in (run, file))
    assert "calibrated on 6 frames, and measured on 2 other frames, such as val/" in printed
    assert f"{fp32:.2f} in fp32 and {int8:.2f} in int8" in printed
    assert int8 == pytest.approx(fp32, abs=1)
    assert file.stat().st_size < (run.out / "model.safetensors").stat().st_size / 3
    staged = (ta.evaluate(shapes, f, stages="best").miou for f in (copy, file))
    assert next(staged) == pytest.approx(next(staged), abs=1)
    with pytest.raises(ta.RequestError, match="computes in int8"):
        ta.baselines.load_run(file, precision="fp32")


def test_int8_is_measured_on_other_frames_without_splits_too(run, write_frames):
    frames = ta.open(write_frames("abcde"))
    halves = [part.keys() for part in divide_frames(run.card, frames)]
    assert halves == [["all/a", "all/b"], ["all/c", "all/d", "all/e"]]
    assert [len(part) for part in divide_frames(run.card, frames[:1])] == [1, 1]


def test_a_transformer_with_nir_exports_in_int8(shapes, tmp_path):
    tiny = {"backbone": "test_vit", "pretrained": False, "nir": True, "steps": 1, "batch_size": 1}
    run = ta.train(shapes, tmp_path, recipe="foundation", device="cpu", **tiny)
    result = ta.export_model(run, tmp_path / "model.onnx", int8=shapes[:2])
    assert "MatMulInteger" in {node.op_type for node in onnx.load(result.out).graph.node}
    sample = shapes[9].resized(width=90, height=37)
    ours, theirs = (ta.baselines.load_run(f, device="cpu").logits(sample) for f in (result, run))
    assert (ours - theirs).std() < 0.1 * theirs.std()


def test_a_plug_in_exports_unless_it_branches_on_the_size(shapes, tiny, tmp_path):
    (code := tmp_path / "models.py").write_text(PLUG_INS)
    good, bad = (
        ta.train(shapes, tmp_path / name, **tiny | {"model": f"{code}:{name}"})
        for name in ("pooling", "branching")
    )
    with pytest.raises(ta.RequestError, match="--trust-model"):
        ta.export_model(good, file := tmp_path / "model.onnx")
    with pytest.raises(ta.RequestError, match="cannot be exported for any image size"):
        ta.export_model(bad, file, trust_model=True)
    assert not file.exists()
    ta.export_model(good, file, trust_model=True)
    expected = ta.baselines.load_run(good, device="cpu", trust_model=True).logits(shapes[0])
    code.unlink()
    np.testing.assert_allclose(ta.baselines.load_run(file).logits(shapes[0]), expected, atol=1e-4)


def test_damaged_and_foreign_files_are_named(run, exported, tmp_path):
    content, foreign = exported.read_bytes(), onnx.load(exported)
    del foreign.metadata_props[:]
    middle, file = len(content) // 2, tmp_path / "other.onnx"
    for damaged, cause in [
        (content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :], "is damaged"),
        (content[:middle], "cannot be read as an ONNX file"),
        (b"", "cannot be read as an ONNX file"),
        (foreign.SerializeToString(), "was not written by `a2d2 export-model`"),
    ]:
        file.write_bytes(damaged)
        with pytest.raises(ta.DataError, match=f"other.onnx: {cause}"):
            ta.baselines.load_run(file)
    with pytest.raises(ta.RequestError, match="not an earlier export"):
        ta.export_model(run, file)


def test_wrong_requests_are_refused(run, exported, shapes_folder):
    for arguments, cause in [
        ((exported, exported), "already exported"),
        ((run, run.out / "model.safetensors"), "not the name of an ONNX file"),
        ((run, shapes_folder / "model.onnx"), "inside the data set"),
    ]:
        with pytest.raises(ta.RequestError, match=cause):
            ta.export_model(*arguments, int8=shapes_folder)
    with pytest.raises(ta.RequestError, match="no device 'gpu'"):
        ta.baselines.load_run(exported, device="gpu")
