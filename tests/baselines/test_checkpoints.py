import json
import pickle
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT

pytest.importorskip("torch")

import torch
from PIL import Image
from safetensors.torch import save_file

import tasnir_a2d2 as ta

EXAMPLES = ROOT / "examples"
VERSION_1 = {
    "format_version": 1,
    "recipe": {"model": "colour_rule:make"},
    "taxonomy": {
        "name": "shapes",
        "names": ["water", "grass", "brick"],
        "colors": [],
        "mapping": {},
    },
    "geometry": {"stored_size": [64, 48], "size": [64, 48], "scale": [1, 1], "undistorted": False},
    "split": "train",
    "step": 1,
    "validation_miou": None,
    "frames": ["train/00"],
}


@pytest.fixture
def colour_rule(tmp_path, monkeypatch):
    """A module in the working folder, which is also an installed entry point."""
    (tmp_path / "colour_rule.py").write_text(
        "import torch\n"
        "def make(num_classes, in_channels): return torch.nn.Conv2d(3, num_classes, 1, bias=False)"
    )
    (info := tmp_path / "rule-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: rule\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tasnir_a2d2.models]\nrule = colour_rule:make\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    sys.modules.pop("colour_rule", None)


def write(file, card):
    save_file(
        {"weight": torch.eye(3).flip(0)[..., None, None]}, file, {"tasnir_a2d2": json.dumps(card)}
    )
    return file


def test_the_first_format_still_opens(colour_rule, shapes):
    file = write(colour_rule / "old.safetensors", VERSION_1)
    assert ta.evaluate(shapes, file, trust_model=True).miou == 100


def test_an_entry_point_names_a_model(colour_rule, shapes):
    sys.path.append(str(colour_rule))
    file = write(colour_rule / "old.safetensors", VERSION_1 | {"recipe": {"model": "rule"}})
    assert ta.evaluate(shapes, file, trust_model=True).miou == 100


def test_code_that_a_checkpoint_names_runs_only_if_trusted(shapes, small, plug_in, tmp_path):
    ta.train(shapes, tmp_path, model_options={"width": 6}, **small)
    plug_in.with_suffix(".ran").unlink()
    with pytest.raises(ta.RequestError, match="--trust-model"):
        ta.baselines.load_run(tmp_path)
    assert not plug_in.with_suffix(".ran").exists()
    assert ta.baselines.load_run(tmp_path, trust_model=True).network.model[0].out_channels == 6
    assert plug_in.with_suffix(".ran").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [("{}:wrong", r"must return \(N, 3"), ("{}:absent", "could not be built"), ("unet", "pspnet")],
)
def test_a_bad_plug_in(shapes, tiny, plug_in, tmp_path, model, message):
    with pytest.raises(ta.RequestError, match=message):
        ta.train(shapes, tmp_path, model=model.format(plug_in), **tiny)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: None, "does not exist"),
        (lambda file: file.write_bytes(pickle.dumps({})), "cannot be read as a checkpoint"),
        (lambda file: save_file({"a": torch.zeros(1)}, file), "does not say what it holds"),
        (lambda file: write(file, {"format_version": 99}), "Upgrade"),
        (lambda file: write(file, VERSION_1 | {"recipe": {"backbone": "resnet18"}}), "do not fit"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, damage, message):
    damage(tmp_path / "model.safetensors")
    with pytest.raises(ta.Error, match=rf"model\.safetensors.*{message}"):
        ta.baselines.load_run(tmp_path)


def test_the_plug_in_example_ends_in_a_benchmark(shapes_folder, tiny, tmp_path, monkeypatch):
    pytest.importorskip("segmentation_models_pytorch")
    monkeypatch.setattr(ta, "train", partial(ta.train, nir=True, **tiny))
    monkeypatch.setattr(ta, "benchmark", partial(ta.benchmark, limit=1))
    monkeypatch.setattr(sys, "argv", ["", str(shapes_folder), str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "plug_in_model.py"), run_name="__main__")
    assert (tmp_path / "benchmark" / "report.html").is_file()


def test_the_loop_example_learns(shapes_folder, capsys):
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / "torch_loop.py"))["main"](str(shapes_folder), 3)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2


def test_a_stored_checkpoint_of_version_1_gives_its_stored_logits(tmp_path, monkeypatch):
    monkeypatch.chdir(stored := Path(__file__).with_name("stored"))
    expected = np.load(stored / "version_1.npz")
    (tmp_path / "train").mkdir()
    Image.fromarray(expected["image"]).save(tmp_path / "train" / "0.png")
    (tmp_path / "dataset.toml").write_text('image = "{split}/{id}.png"')
    frames = ta.open(tmp_path)
    run = ta.baselines.load_run("version_1.safetensors", precision="fp32", trust_model=True)
    np.testing.assert_allclose(run.logits(frames[0]), expected["logits"], atol=1e-4)
    assert run.taxonomy.names == ("water", "grass", "brick")
    assert run.card.geometry.steps == ({"left": 2, "top": 0, "width": 12, "height": 12},)
    assert not run.card.fingerprint[0].differs_from(frames[0])


def test_an_export_cannot_be_fine_tuned(shapes, tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(b"graph")
    with pytest.raises(ta.RequestError, match="Name the run that it came from"):
        ta.train(shapes, tmp_path / "out", init=file)
