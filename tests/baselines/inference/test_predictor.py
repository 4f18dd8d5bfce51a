import pickle

import numpy as np
import pytest

pytest.importorskip("torch")

from safetensors.torch import load_file

import tasnir_a2d2 as ta
from baselines.inference.onnx_backend import OnnxBackend
from baselines.inference.torch_backend import CheckpointBackend


def test_logits_are_the_plain_networks_and_survive_pickling(run, shapes):
    loaded = ta.baselines.load_run(run, device="cpu")  # the default must be fp32 on every CPU
    plain = ta.baselines.build_network(run.card.recipe, 3).eval()
    plain.model.load_state_dict(load_file(run.out / "model.safetensors"))
    expected = plain(ta.baselines.TorchDataset(shapes)[0]["image"][None])[0][0].detach()
    np.testing.assert_allclose(loaded.logits(shapes[0]), expected, atol=1e-3)
    np.testing.assert_allclose(loaded.probabilities(shapes[0]), expected.softmax(0), atol=1e-3)
    assert (
        pickle.loads(pickle.dumps(loaded)).labels(shapes[0]) == expected.argmax(0).numpy()
    ).all()


def test_scoring_with_workers_changes_nothing(run, shapes):
    alone, helped = (ta.evaluate(shapes, run, device="cpu", workers=n).matrix for n in (0, 2))
    assert (helped == alone).all()


def test_every_entry_point_runs_at_the_training_scale(run, shapes):
    loaded, large = ta.baselines.load_run(run), shapes[0].resized(width=192, height=144)
    image = large.image()
    labels = loaded.labels(ta.Sample.from_arrays(image))
    assert (loaded.labels_of(image) == labels).all()
    assert (loaded.labels_of(image.astype(np.uint16) * 257) == labels).mean() > 0.995
    at_training_scale = loaded.labels(shapes[0]).repeat(3, 0).repeat(3, 1)
    assert (labels == at_training_scale).mean() > 0.97
    assert (labels != loaded.labels(large)).any()  # a view that resizes overrides the scale


def test_options_reach_a_loaded_run_its_copies_and_its_settings(run, shapes):
    plain = ta.baselines.load_run(run)
    assert ta.baselines.load_run(plain) is plain
    averaged = ta.baselines.load_run(plain, window=(48, 32), flip=True, scales=[1, 1.25])
    labels = pickle.loads(pickle.dumps(averaged)).labels(shapes[0])
    assert 0.8 < (labels == plain.labels(shapes[0])).mean() < 1
    assert (labels == next(averaged.pairs(shapes[:1]))[1]).all()
    assert averaged.settings.keys() - plain.settings.keys() == {"window", "flip", "scales"}


def test_a_long_job_moves_to_onnx_runtime(shapes, tiny, tmp_path, monkeypatch):
    variant = {"model": "pspnet", "nir": True, "background": True, "validate_every": 0}
    run = ta.baselines.load_run(ta.train(shapes, tmp_path, **tiny | variant), device="cpu")
    monkeypatch.setattr(CheckpointBackend, "WORK_BEFORE_EXPORT", 1)
    calls, logits = [], OnnxBackend.logits
    monkeypatch.setattr(OnnxBackend, "logits", lambda *both: calls.append(1) or logits(*both))
    first = run.logits(shapes[0])
    assert not calls
    np.testing.assert_allclose(run.logits(shapes[0]), first, atol=1e-4)
    calls.clear()
    run.labels(shapes[1])
    assert len(calls) == 1
