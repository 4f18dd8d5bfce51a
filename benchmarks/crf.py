"""The dense CRF beside pydensecrf: time, peak memory and agreement."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cv2
import numpy as np

from baselines.postprocess.crf import dense_crf
from benchmarks.harness import Row, compare, in_new_process, peak_megabytes, real_data, report
from devkit.arrays import Array, Floats32, UInt8s

Crf = Callable[[Floats32, UInt8s, float], Floats32]
SCENES = {
    "A2D2": ("a2d2/**/*camera_frontcenter_000000250.png", "a2d2/**/*label_*_000000250.png"),
    "CamVid": ("camvid/test/0001TP_008550.jpg", "camvid/testannot/0001TP_008550.png"),
    "GOOSE": ("goose/**/*_vis.png", "goose/**/*_labelids.png"),
}


class Case(NamedTuple):
    scene: str
    width: int
    height: int
    classes: int = 23
    theta_alpha: float = 10
    target: float = 3


CASES = [
    Case("GOOSE", 1200, 480, target=8),
    Case("A2D2", 1200, 480, target=8),
    Case("CamVid", 480, 360),
    Case("A2D2", 1920, 1208),
    Case("GOOSE", 1200, 480, classes=3),
    Case("GOOSE", 1200, 480, theta_alpha=80),
    Case("CamVid", 480, 360, classes=3, theta_alpha=80),
]


def read_resized(folder: Path, pattern: str, size: tuple[int, int], flags: int) -> Array:
    image = np.asarray(cv2.imread(str(next(folder.glob(pattern))), flags))
    return cv2.resize(image, size, interpolation=cv2.INTER_NEAREST)


def read_scene(
    folder: Path, name: str, size: tuple[int, int], classes: int
) -> tuple[Floats32, UInt8s]:
    """Return made-up probabilities and the real image at `size`, which is (width, height)."""
    image, label = SCENES[name]
    probs = noisy_probs(read_resized(folder, label, size, cv2.IMREAD_GRAYSCALE), classes)
    return probs, read_resized(folder, image, size, cv2.IMREAD_COLOR)


def noisy_probs(label: Array, classes: int) -> Floats32:
    """Imitate a weak network: blur the labels, and add coarse and fine noise."""
    rng = np.random.default_rng(0)
    height, width = label.shape
    probs = np.empty((classes, height, width), np.float32)
    for index, plane in enumerate(probs):
        truth = cv2.GaussianBlur((label % classes == index).astype(np.float32), (0, 0), 5)
        blotches = rng.standard_normal((height // 16 + 1, width // 16 + 1), np.float32)
        grain = rng.standard_normal(label.shape, np.float32)
        np.exp(3 * truth + cv2.resize(blotches, (width, height)) + grain / 2, out=plane)
    probs /= probs.sum(axis=0)
    return probs


def plain_pydensecrf(probs: Floats32, image: UInt8s, theta_alpha: float) -> Floats32:
    """Run pydensecrf's own call for colour images, without our checks and conversions."""
    from pydensecrf.densecrf import DenseCRF2D

    classes, height, width = probs.shape
    model = DenseCRF2D(width, height, classes)
    model.setUnaryEnergy(-np.log(probs).reshape(classes, -1))
    model.addPairwiseGaussian(sxy=3, compat=3)
    model.addPairwiseBilateral(sxy=theta_alpha, srgb=13, rgbim=image, compat=10)
    return np.asarray(model.inference(5)).reshape(probs.shape)


def memory_and_labels(crf: Crf, inputs: Path, theta_alpha: float) -> tuple[float, float, Array]:
    """Return the megabytes that one call adds in a new process, its peak, and the labels."""
    with np.load(inputs) as stored:
        probs, image = stored["probs"], stored["image"]
    crf(probs[:, :8, :8].copy(), image[:8, :8].copy(), theta_alpha)  # loads the libraries
    before = peak_megabytes()
    beliefs = crf(probs, image, theta_alpha)
    return peak_megabytes() - before, peak_megabytes(), beliefs.argmax(axis=0)


def measure(case: Case, shrink: int, rounds: int) -> Iterator[Row]:
    size = case.width // shrink, case.height // shrink
    probs, image = read_scene(real_data(), case.scene, size, case.classes)
    name = f"{case.scene} {size[0]}x{size[1]}, {case.classes} classes, alpha {case.theta_alpha}"
    sides: list[Crf] = [dense_crf, plain_pydensecrf]
    our_call, peer_call = (partial(crf, probs, image, case.theta_alpha) for crf in sides)
    yield compare(name, our_call, peer_call, target=case.target, rounds=rounds)
    with TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder, "inputs.npz"), probs=probs, image=image)
        runs = [in_new_process(memory_and_labels, crf, inputs, case.theta_alpha) for crf in sides]
        call, process, (ours, theirs) = zip(*runs, strict=True)
    yield Row(
        f"memory of the call ({(ours != theirs).sum()} labels differ)", call[0], call[1], 1, "MB"
    )
    yield Row("memory of the process", process[0], process[1], None, "MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide each side by this")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    report(
        "Dense CRF against pydensecrf, which uses one core: real images, probabilities made from "
        "their labels, 5 iterations, the appearance kernel built in every call",
        (row for case in CASES for row in measure(case, options.shrink, options.rounds)),
    )


if __name__ == "__main__":
    main()
