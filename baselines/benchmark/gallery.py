"""The best and the worst frames, kept small."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from baselines.stages.frame import Frame
from devkit.arrays import UInt8s

_EACH = 3
_LONGEST_SIDE = 420


@dataclass(frozen=True, eq=False)
class Example:
    key: str
    miou: float
    network_miou: float
    image: UInt8s
    masks: tuple[UInt8s, ...]
    """The label, the network's prediction and the best row's."""

    @classmethod
    def of(
        cls, frame: Frame, predicted: Sequence[UInt8s], network: float, best: float
    ) -> "Example":
        scale = min(1, _LONGEST_SIDE / max(frame.sample.size))
        size = [max(1, round(side * scale)) for side in frame.sample.size]
        image = np.asarray(cv2.resize(frame.image, size, interpolation=cv2.INTER_AREA), np.uint8)
        masks = tuple(
            np.asarray(cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
            for mask in (frame.label, *predicted)
        )
        return cls(frame.sample.key, best, network, image, masks)


def extremes(examples: Sequence[Example]) -> list[Example]:
    """The few at either end, from best to worst."""
    ranked = sorted(examples, key=lambda example: -example.miou)
    return ranked[:_EACH] + ranked[_EACH:][-_EACH:]
