import pickle

import numpy as np
import pytest

pytest.importorskip("torch")

from safetensors.torch import load_file

import tasnir_a2d2 as ta


def test_logits_are_the_plain_networks_and_survive_pickling(run, shapes):
    loaded = ta.baselines.load_run(run, device="cpu", precision="fp32")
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
