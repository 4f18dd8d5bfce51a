from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage, special

pytest.importorskip("timm")

from baselines.benchmark.results import Reliability
from baselines.benchmark.score import boundaries, reliability_sums
from baselines.postprocess.temperature import fit_temperature


def make_frame(random, left, right, size=(72, 96)):
    """Labels drawn from known probabilities, and logits too sharp by a factor on either half."""
    true = random.normal(0, 2, (3, *size)).astype(np.float32)
    label = (true + random.gumbel(size=true.shape)).argmax(0).astype(np.uint8)
    label[0] = 255
    is_right = np.broadcast_to(np.arange(size[1]) >= size[1] // 2, size)
    image = np.dstack([is_right * np.uint8(200)] * 3)
    return SimpleNamespace(
        logits=true * np.float32([left, right])[is_right * 1], label=label, image=image
    )


def reliability(frames, network=None, temperature="none"):
    sums = 0
    for frame in frames:
        logits = frame.logits
        scaled = network.scaled(logits, frame.image, temperature).numpy() if network else logits
        assert (scaled.argmax(0) == logits.argmax(0)).all()
        sums += reliability_sums(special.log_softmax(scaled, 0), frame.label, logits.argmax(0))
    return Reliability.of(sums[0])


def test_metrics_match_torchmetrics_and_scikit_learn():
    metrics = pytest.importorskip("torchmetrics.functional.classification")
    log_loss = pytest.importorskip("sklearn.metrics").log_loss
    import torch

    random = np.random.default_rng(0)
    frames = [make_frame(random, 0.5, 1.5), make_frame(random, 1, 1, (20, 30))]
    probs = np.hstack([special.softmax(f.logits[:, 1:], 0).reshape(3, -1) for f in frames]).T
    labels = np.hstack([frame.label[1:].ravel() for frame in frames])
    ours, tensors = reliability(frames), (torch.tensor(probs), torch.tensor(labels).long())
    for found, norm in ((ours.ece, "l1"), (ours.mce, "max")):
        expected = metrics.multiclass_calibration_error(*tensors, 3, n_bins=15, norm=norm)
        assert found == pytest.approx(100 * expected.item(), abs=0.01)
    assert ours.nll == pytest.approx(log_loss(labels, probs), rel=1e-5)


def test_boundaries_match_scipy():
    label = (
        np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), (6, 7)).repeat(7, 0).repeat(7, 1)
    )
    near = sum(ndimage.binary_dilation(label == k, np.ones((5, 5))).astype(int) for k in range(3))
    assert (boundaries(label) == ((near > 1) & (label != 255))).all()


@pytest.mark.parametrize("sharpness", [0.5, 3])
def test_the_global_temperature_is_recovered(sharpness):
    frame = make_frame(np.random.default_rng(0), sharpness, sharpness)
    assert fit_temperature([frame]).overall.item() == pytest.approx(sharpness, rel=0.05)


def test_local_temperatures_correct_what_one_cannot():
    random = np.random.default_rng(0)
    frames = [make_frame(random, 1, 4) for _ in range(10)]
    network = fit_temperature(frames[:8])
    plain, overall, local = (
        reliability(frames[8:], network, t) for t in ("none", "global", "local")
    )
    ideal = reliability([make_frame(random, 1, 1) for _ in range(4)])
    assert local.ece < plain.ece / 2
    assert local.nll - ideal.nll < (overall.nll - ideal.nll) / 2


def test_a_frame_smaller_than_the_kernel():
    frame = make_frame(np.random.default_rng(0), 2, 2, (3, 2))
    assert sum(reliability([frame], fit_temperature([frame]), "local").pixels) == 4
