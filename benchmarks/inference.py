"""Time the prediction of labels for an image in memory on a CPU, against ONNX Runtime in fp32.

    python -m benchmarks.inference [--checkpoint RUN] [--size 1200x480]

The peer is a plain session on the exported network, followed by OpenCV's arg-max. Without a
checkpoint, the networks are the published ones on ResNet-50, with ImageNet weights under an
untrained head. int8 is calibrated on the timed image, so its loss is not measured here:
`a2d2 export-model --int8` does that.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
import torch
from torch import nn

import tasnir_a2d2 as ta
from baselines.card import Card, InputGeometry
from baselines.checkpoint import checkpoint_file
from baselines.inference.export import export_graph, quiet
from baselines.inference.modules import PixelNetwork
from baselines.inference.onnx_backend import OnnxBackend, onnxruntime
from baselines.inference.predictor import Predictor
from baselines.inference.quantize import quantized
from baselines.inference.torch_backend import load_network
from baselines.models import Network, build_network
from baselines.recipes import load_recipe
from benchmarks.harness import Row, compare, real_data, report
from devkit.arrays import Array


@torch.no_grad()
def untrained(model: str, sample: ta.Sample) -> tuple[Card, Network]:
    """Build a network whose head's batch norms fit the image, so that many classes appear."""
    torch.manual_seed(0)
    recipe, taxonomy = load_recipe("tas-nir-deeplabv3plus", model=model), ta.taxonomy("tas500")
    card = Card(
        recipe=recipe, taxonomy=taxonomy, geometry=InputGeometry.of(sample), split="", frames=()
    )
    module = PixelNetwork(network := build_network(recipe, len(taxonomy)), card)
    for name, norm in network.model.named_modules():
        if isinstance(norm, nn.BatchNorm2d) and not name.startswith("backbone"):
            norm.train().momentum = 1.0
    module(torch.tensor(sample.image())[None].float())
    return card, network.eval()


def plain_labels(session: onnxruntime.InferenceSession, image: Array) -> Array:
    logits = session.run(None, {"image": image[None].astype(np.float32)})[0][0]
    return cv2.reduceArgMax(logits.reshape(len(logits), -1), 0).reshape(image.shape[:2])


def rows(card: Card, network: Network, image: Array, rounds: int) -> Iterator[Row]:
    fp32 = export_graph(network, card)
    with quiet():
        int8 = quantized(fp32, [image])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows our turn
    peer = partial(plain_labels, onnxruntime.InferenceSession(fp32.SerializeToString(), options))
    height, width, _ = image.shape
    sample = ta.Sample.from_arrays(image).resized(width=width, height=height)
    for name, backend, target in [
        ("exported with --int8", OnnxBackend(int8.SerializeToString()), 2),
        ("exported, or a checkpoint in a long job", OnnxBackend(fp32.SerializeToString()), None),
        ("a checkpoint's first frames, in PyTorch", network, None),
    ]:
        yield compare(
            f"{card.recipe.model}, {card.recipe.backbone}: {name}",
            partial(Predictor(backend, card).labels, sample),
            partial(peer, image),
            target=target,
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
        [load_network(checkpoint_file(options.checkpoint), trust=False)]
        if options.checkpoint
        else (untrained(model, sample) for model in ("deeplabv3plus", "pspnet"))
    )
    report(
        f"A real A2D2 image at {options.size}, against ONNX Runtime {onnxruntime.__version__}",
        (row for pair in networks for row in rows(*pair, sample.image(), options.rounds)),
    )


if __name__ == "__main__":
    main()
