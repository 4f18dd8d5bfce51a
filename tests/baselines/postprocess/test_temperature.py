from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage, special

from baselines.benchmark.results import Reliability
from baselines.benchmark.statistics import boundaries, reliability_sums
from baselines.postprocess.temperature import TemperatureNetwork
from baselines.postprocess.temperature_fit import BatchLoss, Tiles, fit_temperature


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
        scaled = logits / (network.temperatures(logits, frame.image, temperature) if network else 1)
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
    assert fit_temperature([frame]).overall == pytest.approx(sharpness, rel=0.05)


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


@pytest.mark.parametrize("architecture", ["ranked", "published"])
def test_the_network_and_its_gradient_match_torch(architecture):
    torch = pytest.importorskip("torch")
    functional, random = torch.nn.functional, np.random.default_rng(0)
    network = TemperatureNetwork.initial(6, architecture, 1.5)
    for value in network.weights.values():
        value += random.normal(0, 0.02, value.shape).astype("f4")
    logits = random.normal(0, 3, (6, 72, 48)).astype("f4")
    image = random.integers(0, 256, (72, 48, 3), np.uint8)
    label = random.choice(np.uint8([0, 1, 2, 5, 255]), (72, 48))
    weights = {name: torch.tensor(v, requires_grad=True) for name, v in network.weights.items()}

    def convolve(layer, planes):
        padded = functional.pad(planes, [4] * 4, "reflect")
        return functional.conv2d(
            padded, weights[f"{layer}.weight"], weights[f"{layer}.bias"], 1, 0, 2
        )

    values = seen = torch.tensor(logits)
    if architecture == "ranked":
        seen = (values / 1.5).log_softmax(0).topk(4, 0).values.clamp(min=-8) / 8 + 1
    leaves, gates = convolve("on_logits", seen).split(4)
    left, right = leaves[0::2].lerp(leaves[1::2], gates[:2].sigmoid())
    from_image = convolve("on_image", torch.tensor(image).permute(2, 0, 1) / 255 - 0.5)[0]
    root = left.lerp(right, gates[2].sigmoid()).lerp(from_image, gates[3].sigmoid())
    ranked = architecture == "ranked"
    expected = 1.5 * (2 * (root / 2).tanh()).exp() if ranked else (1.5 + root).clamp(min=0.05)
    found = network.temperatures(logits, image, "local")
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-4)
    scaled, target = (values / expected)[None], torch.tensor(label)[None].long()
    functional.cross_entropy(scaled, target, ignore_index=255, reduction="sum").backward()
    tiles = Tiles.of(SimpleNamespace(logits=logits, image=image, label=label), 1, random)
    for name, gradient in BatchLoss(network, tiles).gradients().items():
        exact = weights[name].grad.numpy()
        np.testing.assert_allclose(gradient, exact, atol=1e-3 * np.abs(exact).max())


def test_the_published_network_learns_which_class_is_overrated():
    random = np.random.default_rng(0)
    frames = [make_frame(random, 2, 2) for _ in range(6)]
    for frame in frames:
        frame.logits *= np.where(frame.logits.argmax(0) == 0, np.float32(3), np.float32(1))
    network = fit_temperature(frames[:5], "published")
    overall, local = (reliability(frames[5:], network, kind) for kind in ("global", "local"))
    assert local.nll < overall.nll


def test_a_frame_smaller_than_the_kernel():
    frame = make_frame(np.random.default_rng(0), 2, 2, (3, 2))
    assert sum(reliability([frame], fit_temperature([frame]), "local").pixels) == 4
