"""The frames that calibrate a quantised network, and the loss that it has on other frames."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from baselines.card import Card
from baselines.inference.passes import Passes
from baselines.inference.predictor import Predictor, read_input
from baselines.selection import choose_split, evenly_spaced, having
from devkit.arrays import Array
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.splits import EVERY_FRAME
from devkit.errors import Error, MissingError, RequestError
from devkit.metrics.masks import Scores, confusion
from devkit.reporting import progress_bar

_CALIBRATION_FRAMES, _MEASURED_FRAMES = 32, 64


@dataclass(frozen=True)
class Int8Loss:
    """The difference between a quantised network and its float32 form, as it was measured."""

    calibration_frames: tuple[str, ...]
    """The keys of the frames that the ranges of the activations come from."""
    frames: tuple[str, ...]
    """The keys of the measured frames. They are other frames, unless the data has only one."""
    equal_labels: float
    """The share of the pixels that get the same class from both networks, in percent."""
    miou_fp32: float | None
    """The mIoU in float32 in percent, or None if no frame has labels of the network's classes."""
    miou_int8: float | None
    """The mIoU in int8 in percent, or None if no frame has labels of the network's classes."""

    @property
    def miou_loss(self) -> float | None:
        """`miou_fp32` minus `miou_int8`, or None without labels."""
        if self.miou_fp32 is None or self.miou_int8 is None:
            return None
        return self.miou_fp32 - self.miou_int8

    def __str__(self) -> str:
        measured = f"{len(self.frames):,} other frames, such as {self.frames[0]}"
        if self.frames == self.calibration_frames:
            measured = "the same frame, so the loss on others may be larger"
        loss = "The loss of mIoU is unknown, since they have no labels of the network's classes."
        if self.miou_loss is not None:
            loss = (
                f"The mIoU is {self.miou_fp32:.2f} in fp32 and {self.miou_int8:.2f} in int8, "
                f"a {'gain' if self.miou_loss < 0 else 'loss'} of {abs(self.miou_loss):.2f}."
            )
        return (
            f"int8 was calibrated on {len(self.calibration_frames):,} frames, and measured on "
            f"{measured}.\n{self.equal_labels:.2f}% of the labels equal those of fp32.\n{loss}"
        )


def divide_frames(card: Card, dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Choose the frames to calibrate on and the frames to measure on.

    Args:
        card: The network's card.
        dataset: The frames to choose from.

    Returns:
        Frames of `train` and frames of `val`, so that `test` stays unused. If the data lacks one
        of these splits, the first and the second half of the other one, or of all frames.

    Raises:
        MissingError: No frame has the inputs of the network.
    """
    dataset = card.geometry.match_undistortion(having(dataset, card.needs, EVERY_FRAME))
    found = []
    for name in "train", "val":
        with suppress(Error):
            found.append(choose_split(dataset, name, name, card.split_for(dataset))[1])
    if len(found := [frames for frames in found if frames]) < 2:
        frames = found[0] if found else dataset
        found = [frames[: max(len(frames) // 2, 1)], frames[len(frames) // 2 :]]
    calibration, measured = found
    measured = measured.select(has="label") or measured
    return evenly_spaced(calibration, _CALIBRATION_FRAMES), evenly_spaced(
        measured, _MEASURED_FRAMES
    )


def calibration_pixels(card: Card, frames: Dataset) -> list[Array]:
    """Read one window of each frame, as the network gets it. The windows take turns."""
    passes, chosen = Passes(card.recipe.window), []
    for number, sample in enumerate(frames):
        pixels = read_input(card, sample)
        windows = passes.windows(*pixels.shape[1::-1])
        chosen.append(pixels[windows[number % len(windows)]].copy())
    return chosen


def measure_loss(
    fp32: Predictor, int8: Predictor, calibration: Dataset, frames: Dataset
) -> Int8Loss:
    """Run both networks on `frames`, and compare their labels with each other and the truth."""
    labelled = False
    with suppress(RequestError, MissingError):  # the data has no classes, or other ones
        frames = fp32.card.matched(frames)
        labelled = bool(frames.has("label").all())
    classes, equal, pixels = len(fp32.taxonomy), 0, 0
    matrices = np.zeros((2, classes, classes + 1), np.int64)
    with progress_bar("measure int8", len(frames)) as advance:
        for sample in map(Sample.cached, frames):
            both = fp32.labels(sample), int8.labels(sample)
            equal, pixels = equal + int((both[0] == both[1]).sum()), pixels + both[0].size
            if labelled:
                matrices += [confusion(sample.label(), labels, classes) for labels in both]
            advance(1)
    before, after = (Scores(m, fp32.taxonomy).miou if m.any() else None for m in matrices)
    keys = tuple(calibration.keys()), tuple(frames.keys())
    return Int8Loss(*keys, 100 * equal / pixels, before, after)
