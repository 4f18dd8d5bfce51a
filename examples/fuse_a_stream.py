"""Label a stream of colour and NIR pairs with a network and its fitted stages, as a robot would.

    a2d2 train DATA -o run
    a2d2 benchmark DATA --checkpoint run -o results
    a2d2 export-model run -o robot/model.onnx
    python examples/fuse_a_stream.py robot/model.onnx DATA

With an ONNX file it needs no torch. The frames of DATA stand in for the cameras, and the NIR
camera's exposure drifts as it would outdoors. Replace `camera` with your own driver.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tasnir_a2d2 as ta


def camera(source: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (H, W, 3) RGB images, each with its aligned (H, W) NIR image."""
    for number, sample in enumerate(ta.open(source).select(has="nir")):
        nir, gain = sample.nir(), 2 ** np.sin(number / 3)
        yield sample.image(), (nir * gain).clip(max=np.iinfo(nir.dtype).max).astype(nir.dtype)


def main(model: Path, source: Path) -> None:
    network = ta.baselines.load_run(model)
    stages = ta.baselines.load_stages(network)
    for number, (rgb, nir) in enumerate(camera(source)):
        sample = ta.Sample.from_arrays(rgb, nir)
        labels = stages.labels(sample, network.logits(sample))  # (H, W) class ids
        shares = np.bincount(labels.ravel(), minlength=stages.classes) / labels.size
        named = zip(stages.taxonomy.names, shares, strict=True)
        print(number, ", ".join(f"{name} {share:.0%}" for name, share in named if share))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("source", metavar="DATA", type=Path)
    main(**vars(parser.parse_args()))
