import shutil

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import tasnir_a2d2 as ta
from baselines.training.trainer import Trainer
from tasnir_a2d2.cli.training import train

# The weights hardly change, and the batch norms' statistics are left out of the comparisons.
STILL = {"steps": 1, "learning_rate": 1e-12, "validate_every": 0}


def weights(run):
    tensors = load_file(run.out / "model.safetensors")
    return {name: t for name, t in tensors.items() if name.endswith(("weight", "bias"))}


def with_classes(folder, to, classes):
    file = shutil.copytree(folder, to) / "dataset.toml"
    file.write_text(file.read_text().replace('["water", "grass", "brick"]', classes))
    return ta.open(to)


def test_it_starts_from_the_runs_weights_and_recipe(run, shapes_folder, shapes, tmp_path):
    options = f"--init {run.out} -o {tmp_path} --steps 1 --learning-rate 1e-12".split()
    result = CliRunner().invoke(train, [str(shapes_folder), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    tuned = ta.baselines.load_run(tmp_path)
    assert tuned.card.recipe.decoder_channels == run.card.recipe.decoder_channels
    assert tuned.card.init == run.card
    assert tuned.card.validation_miou > 80


@pytest.mark.parametrize(
    "classes", ['["brick", "sand", "Water"]', '["brick", "sand", "Water", "x"]']
)
def test_classes_keep_their_weights_by_name(run, shapes_folder, tmp_path, classes, recwarn):
    frames = with_classes(shapes_folder, tmp_path / "data", classes)
    old, new = weights(run), weights(ta.train(frames, tmp_path / "run", init=run, **STILL))
    for name in "decoder.2.weight", "decoder.2.bias":
        before, after = old.pop(name), new.pop(name)
        torch.testing.assert_close(after[[0, 2]], before[[2, 0]])
        assert not torch.allclose(after[1], before[1])
    torch.testing.assert_close(new, old)


@pytest.mark.parametrize("network", [{}, {"backbone": "test_vit", "model": "fpn"}], ids=str)
def test_added_nir_changes_no_prediction_at_first(shapes, tiny, tmp_path, monkeypatch, network):
    first = ta.train(shapes, tmp_path / "rgb", **tiny | network | {"validate_every": 0})

    def no_step(trainer, batch):
        trainer.step += 1
        return torch.zeros(())

    monkeypatch.setattr(Trainer, "train_step", no_step)
    second = ta.train(shapes, tmp_path / "nir", init=first, nir=True)
    rgb, nir = (ta.baselines.load_run(each) for each in (first, second))
    assert nir.card.needs == ("image", "nir")
    np.testing.assert_allclose(nir.logits(shapes[0]), rgb.logits(shapes[0]), atol=1e-4)
    with pytest.raises(ta.RequestError, match="needs --nir"):
        ta.train(shapes, tmp_path / "back", init=second, nir=False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "pspnet"}, r"does not fit .*pspnet.* lacks \d+"),
        ({"decoder_channels": 4}, r"decoder\.0\.conv\.weight has the shape"),
        ({"weights": "w.pth"}, "only one"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(run, shapes, tmp_path, change, cause):
    with pytest.raises(ta.RequestError, match=cause):
        ta.train(shapes, tmp_path, init=run, **change)
    assert not list(tmp_path.iterdir())


def test_the_first_runs_frames_are_not_scored(run, shapes, tmp_path):
    training = shapes.select(split="train")
    tuned = ta.train(training[:2], tmp_path, init=run, **STILL)
    with pytest.raises(ta.RequestError, match="was trained on"):
        ta.evaluate(training[2:], tuned)
    with pytest.raises(ta.RequestError, match=r"other settings or data \(init"):
        ta.train(training[:2], tmp_path, recipe=tuned.card.recipe)


def test_a_plug_in_needs_trust(shapes, shapes_folder, small, tmp_path):
    first = ta.train(shapes, tmp_path / "first", **small)
    with pytest.raises(ta.RequestError, match="--trust-model"):
        ta.train(shapes, tmp_path / "second", init=first)
    frames = with_classes(shapes_folder, tmp_path / "data", '["brick", "grass", "water"]')
    second = ta.train(frames, tmp_path / "second", init=first, trust_model=True, nir=True, **STILL)
    torch.testing.assert_close(weights(second)["3.weight"], weights(first)["3.weight"].flip(0))
