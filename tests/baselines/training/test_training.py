import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tasnir_a2d2 as ta
from baselines.recipes import load_recipe
from baselines.training.trainer import SegmentationLoss, Trainer, learning_rate
from tests.baselines.support import TORCHRUN_ON_LOOPBACK


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_it_learns_from_the_train_split_alone_and_logs(run, shapes):
    assert run.card.frames == tuple(shapes.select(split="train").keys())
    assert run.card.validation_miou > 80
    assert ta.evaluate(shapes, run, split="val", precision="fp32").miou == run.card.validation_miou
    log = EventAccumulator(str(run.out / "logs")).Reload()
    assert [event.step for event in log.Scalars("train/loss")] == [10, 20, 30, 40]
    assert log.Scalars("validation/miou")[-1].value == pytest.approx(run.card.validation_miou)


@pytest.mark.parametrize(
    "settings", [{"dropout": 0.3}, {"optimizer": "sgd", "ema_decay": 0}], ids=str
)
def test_a_killed_run_resumes_exactly(shapes, tiny, tmp_path, monkeypatch, settings):
    settings = {**tiny, **settings, "steps": 4, "save_every": 2, "validate_every": 0}
    ta.train(shapes, tmp_path / "whole", **settings)
    train_step, steps = Trainer.train_step, []

    def learn_until_killed(trainer, batch):
        steps.append(trainer.step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", learn_until_killed)
    with pytest.raises(KeyboardInterrupt):
        ta.train(shapes, tmp_path / "killed", **settings)
    for _ in "resumed", "finished already":
        ta.train(shapes, tmp_path / "killed", **settings)
    assert steps == [0, 1, 2, 3, 2, 3]
    torch.testing.assert_close(
        weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0
    )


def test_loader_workers_change_nothing(shapes, small, tmp_path):
    for workers in 0, 2:
        ta.train(shapes, tmp_path / str(workers), workers=workers, **small)
    torch.testing.assert_close(weights(tmp_path / "0"), weights(tmp_path / "2"), atol=0, rtol=0)


def test_no_workers_means_none_for_validation_too(shapes, small, tmp_path, monkeypatch):
    monkeypatch.setattr("baselines.inference.torch_backend.default_workers", lambda device: 2)
    monkeypatch.setattr("baselines.inference.torch_backend._FRAMES_PER_WORKER", 1)
    monkeypatch.delattr("multiprocessing.process.BaseProcess.start")
    assert ta.train(shapes, tmp_path, workers=0, **small).card.validation_miou is not None


def test_two_processes_under_torchrun_learn_what_one_does(shapes, shapes_folder, tmp_path):
    (tmp_path / "linear.py").write_text(
        "import torch\n"
        "def make(num_classes, in_channels): return torch.nn.Conv2d(in_channels, num_classes, 1)"
    )
    # With background every pixel counts, so the mean of two halves is the mean of the batch.
    (tmp_path / "recipe.toml").write_text(
        f"model = '{tmp_path}/linear.py:make'\nsteps = 5\nbatch_size = 4\nbackground = true\n"
        "learning_rate = 0.1\nprecision = 'fp32'"
    )
    alone = ta.train(shapes, tmp_path / "alone", recipe=tmp_path / "recipe.toml", device="cpu")
    command = [Path(sys.executable).with_name("a2d2"), "train", shapes_folder, "-o", "together"]
    command += ["--recipe", "recipe.toml", "--device", "cpu"]
    result = subprocess.run(
        [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, *command],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        timeout=300,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(weights(tmp_path / "together"), weights(tmp_path / "alone"))
    card = json.loads((tmp_path / "together" / "run.json").read_text())
    assert card["validation_miou"] == pytest.approx(alone.card.validation_miou, abs=0.1)


def test_other_settings_and_other_files_are_never_overwritten(run, shapes, tiny, tmp_path):
    with pytest.raises(ta.RequestError, match=r"other settings .*steps"):
        ta.train(shapes, run.out, **tiny)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ta.RequestError, match=r"thesis\.tex"):
        ta.train(shapes, tmp_path, **tiny)
    with pytest.raises(ta.RequestError, match="inside the data set"):
        ta.train(shapes, f"{shapes.roots[0]}/run", **tiny)


def test_a_damaged_frame_is_named_from_a_worker_too(shapes_folder, small, tmp_path, monkeypatch):
    monkeypatch.setattr("baselines.training.trainer._CACHED_PIXELS", 0)
    monkeypatch.setattr("tasnir_a2d2.commands.train.PROBED_FRAMES", 1)
    folder = shutil.copytree(shapes_folder, tmp_path / "data")
    (folder / "train" / "03_rgb.png").write_bytes(b"")
    with pytest.raises(ta.DataError, match=r"03_rgb\.png"):
        ta.train(ta.open(folder), tmp_path / "run", workers=1, **small | {"steps": 3})


def test_a_damaged_validation_frame_is_left_out(shapes_folder, small, tmp_path, capsys):
    folder = shutil.copytree(shapes_folder, tmp_path / "data")
    (folder / "val" / "06_label.png").write_bytes(b"")
    assert ta.train(ta.open(folder), tmp_path / "run", **small).card.validation_miou is not None
    assert "06_label.png" in capsys.readouterr().err


def test_divergence_is_an_error_and_saves_nothing(shapes, small, tmp_path, monkeypatch):
    monkeypatch.setattr("baselines.training.trainer.learning_rate", lambda *_: 1e30)
    with pytest.raises(ta.Error, match="lower --learning-rate"):
        ta.train(shapes, tmp_path, **small | {"steps": 4})
    assert not list(tmp_path.glob("*.safetensors"))


def test_the_a2d2_recipe_merges_classes_and_evaluate_follows(labelled, small, tmp_path):
    frames = labelled.resized(width=64, height=40)
    run = ta.train(frames, tmp_path, recipe="a2d2-pspnet-r101", limit=2, **small)
    assert weights(tmp_path)["3.weight"].shape[0] == 19
    network = ta.baselines.load_run(run, trust_model=True)
    assert network.card.geometry.input_size(labelled[0]) == (64, 40)
    assert network.logits(labelled[0]).shape == (18, *labelled[0].size[::-1])
    scores = ta.evaluate(labelled, network, limit=1)
    assert (scores.taxonomy.name, scores.split) == ("a2d2-18", "test")
    assert scores.matrix.shape == (18, 19)


def test_a_region_is_the_centre_of_the_frames(shapes, small, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("baselines.training.loop.fit", lambda card, frames, *_: seen.append(frames))
    ta.train(shapes, tmp_path, region=(32, 40), **small)
    assert (seen[0][0].image() == shapes.select(split="train")[0].image()[4:44, 16:48]).all()


def test_large_frames_shrink_unless_the_view_resizes(shapes, small, tmp_path):
    run = ta.train(shapes, tmp_path / "shrunk", max_side=48, **small)
    assert (run.card.geometry.stored_size, run.card.geometry.size) == ((64, 48), (48, 36))
    assert ta.evaluate(shapes, run, trust_model=True).matrix.sum() == 3 * 64 * 47
    resized = shapes.resized(width=60, height=40)
    assert ta.train(resized, tmp_path / "own", max_side=48, **small).card.geometry.size == (60, 40)


def test_the_command_takes_options_and_fields(a2d2, shapes_folder, tmp_path):
    options = "--model pspnet --no-pretrained --nir --steps 1 --crop-size 32x32 --batch-size 1"
    fields = ["--set", "head_channels=8", "--set", "scale_range=[1, 2]", "--set", "optimizer=sgd"]
    result = a2d2(
        "train", shapes_folder, "-o", tmp_path, "--split", "val", *options.split(), *fields
    )
    assert "pspnet after 1 steps on 2 frames of val" in result.stdout
    card = ta.baselines.load_run(tmp_path).card
    assert (card.recipe.nir, card.recipe.scale_range, card.recipe.optimizer) == (
        True,
        (1, 2),
        "sgd",
    )
    assert card.validation_miou is None
    assert (
        "no recipe field"
        in a2d2("train", shapes_folder, "-o", tmp_path, "--set", "a=1", status=2).stderr
    )


def test_the_schedule_is_torchs_polynomial_after_a_warm_up():
    recipe = load_recipe("a2d2-pspnet-r101", steps=10, warmup=0.2)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    schedule, expected = torch.optim.lr_scheduler.PolynomialLR(optimizer, 10, 0.9), []
    for _ in range(10):
        expected += schedule.get_last_lr()
        optimizer.step(), schedule.step()
    assert [learning_rate(recipe, step) for step in range(10)] == pytest.approx(
        [0.005, *expected[1:]]
    )


def test_the_loss_is_weighted_cross_entropy_plus_dice():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(0, 2, (2, 8, 8))
    labels[0, :3] = 255
    shares = np.array([0.8, 0.15, 0.05])
    loss = SegmentationLoss(load_recipe("quick", class_balance=0.5, auxiliary_weight=0.4), shares)
    class_weights = torch.tensor(shares**-0.5).float()
    entropy = torch.nn.functional.cross_entropy(logits, labels, class_weights, ignore_index=255)
    probs, truth = logits.softmax(1).movedim(1, 3)[labels != 255], labels[labels != 255]
    dice = sum(
        2 * probs[truth == k, k].sum() / (probs[:, k].sum() + (truth == k).sum()) for k in (0, 1)
    )
    torch.testing.assert_close(loss([logits, logits], labels), 1.4 * (entropy + 1 - dice / 2))
    assert loss([logits], torch.full_like(labels, 255)) == 0
