"""Time the prediction of labels for an image in memory on a CPU, against plain fp32 PyTorch.

    python -m benchmarks.inference [--checkpoint RUN] [--size 1200x480]

Without a checkpoint, the networks are the published ones on ResNet-50, with ImageNet weights under
an untrained head. Their labels are far closer to ties than a trained network's.
"""

import argparse
from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import nn

import tasnir_a2d2 as ta
from baselines.card import Card, InputGeometry
from baselines.checkpoint import checkpoint_file, read_checkpoint
from baselines.inference.fuse import FusedConv
from baselines.inference.predictor import Predictor
from baselines.models import Network, build_network
from baselines.recipes import load_recipe
from baselines.torch_dataset import MEAN, STD
from benchmarks.harness import Row, compare, real_data, report
from devkit.arrays import Array


def as_input(image: Array, device: torch.device | None = None) -> torch.Tensor:
    pixels, mean, std = (torch.as_tensor(a, device=device) for a in (image, MEAN[:3], STD[:3]))
    return ((pixels / 255 - mean) / std).permute(2, 0, 1)[None].contiguous()


@torch.inference_mode()
def plain_labels(network: Network, image: Array) -> Array:
    device = next(network.parameters()).device
    labels: Array = network(as_input(image, device))[0][0].argmax(0).byte().cpu().numpy()
    return labels


@torch.no_grad()
def untrained(model: str, sample: ta.Sample) -> tuple[Network, Card]:
    """Build a network whose head's batch norms fit the image, so that many classes appear."""
    torch.manual_seed(0)
    recipe, taxonomy = load_recipe("tas-nir-deeplabv3plus", model=model), ta.taxonomy("tas500")
    network = build_network(recipe, len(taxonomy)).eval()
    for name, norm in network.model.named_modules():
        if isinstance(norm, nn.BatchNorm2d) and not name.startswith("backbone"):
            norm.train().momentum = 1.0
    network(as_input(sample.image()))
    card = Card(
        recipe=recipe, taxonomy=taxonomy, geometry=InputGeometry.of(sample), split="", frames=()
    )
    return network.eval(), card


def trained(run: str) -> tuple[Network, Card]:
    card, weights = read_checkpoint(checkpoint_file(run))
    network = build_network(load_recipe(card.recipe, pretrained=False), len(card.taxonomy))
    network.model.load_state_dict(weights)
    return network.eval(), card


def rows(network: Network, card: Card, image: Array, rounds: int) -> Iterator[Row]:
    predictor = Predictor(network, card)
    cases = {"": predictor}
    if predictor.dtype == torch.float32:
        cases[", without Winograd"] = direct = deepcopy(predictor)
        for module in direct.network.modules():
            if isinstance(module, FusedConv):
                module.may_use_winograd = False
    expected = plain_labels(network, image)
    for suffix, ours in cases.items():
        equal = 100 * (ours.labels_of(image) == expected).mean()
        name = f"{card.recipe.model}, {card.recipe.backbone}, {ours.dtype}{suffix}"
        yield compare(
            f"{name}: {equal:.2f}% of labels equal{' (under 99: MISSED)' * int(equal < 99)}",
            lambda ours=ours: ours.labels_of(image),  # type: ignore[misc]
            lambda: plain_labels(network, image),
            target=None if suffix else 2 if ours.dtype == torch.bfloat16 else 1.4,
            rounds=rounds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint")
    parser.add_argument("--size", default="1200x480")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    width, height = map(int, options.size.split("x"))
    sample = (
        ta.open(real_data() / "a2d2").select(has="image")[0].resized(width=width, height=height)
    )
    networks = (
        [trained(options.checkpoint)]
        if options.checkpoint
        else [untrained(model, sample) for model in ("deeplabv3plus", "pspnet")]
    )
    report(
        f"A real A2D2 image at {options.size}, against plain fp32 PyTorch {torch.__version__}",
        (row for pair in networks for row in rows(*pair, sample.image(), options.rounds)),
    )


if __name__ == "__main__":
    main()
