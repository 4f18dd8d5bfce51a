"""The pixels that a network was trained on, and how other frames are brought to them."""

import math
from typing import Self

import msgspec
import numpy as np

from devkit.dataset import Dataset
from devkit.errors import RequestError, if_present
from devkit.images import Size
from devkit.sample import Sample
from devkit.view import Resize


class Geometry(msgspec.Struct, frozen=True):
    """Sizes and scale are the first training frame's."""

    stored_size: Size
    size: Size
    scale: tuple[float, float]
    """Training pixels for each stored pixel, across and down."""
    undistorted: bool
    """By the view, or as stored."""
    steps: tuple[dict[str, int], ...] = ()
    """The view's crops (left, top, width, height) and resizes (width, height), in order."""
    mixed_sizes: bool = False

    @classmethod
    def of(cls, first: Sample, *others: Sample) -> Self:
        stored = first.source.size(first.row)
        window = first.view.window(*stored)
        return cls(
            stored,
            first.size,
            scale=(float(1 / window.step_u), float(1 / window.step_v)),
            undistorted=all(map(_is_undistorted, (first, *others))),
            steps=tuple(step._asdict() for step in first.view.steps),
            mixed_sizes=any(other.source.size(other.row) != stored for other in others),
        )

    def input_size(self, sample: Sample) -> Size:
        """The size at which things look as large as in training, unless the view chose one."""
        self._require_lens_of(sample)
        if any(isinstance(step, Resize) for step in sample.view.steps):
            return sample.size
        width, height = np.multiply(sample.size, self._scale_of(sample)).round().clip(min=1)
        return int(width), int(height)

    def with_lens(self, dataset: Dataset) -> Dataset:
        """Undistorted, if the training frames were."""
        differs = any(map(self._other_lens, _one_of_each_camera(dataset)))
        return dataset.undistorted() if differs else dataset

    def require_lens(self, dataset: Dataset) -> None:
        for sample in _one_of_each_camera(dataset):
            self._require_lens_of(sample)

    def _scale_of(self, sample: Sample) -> tuple[float, float]:
        width, height = stored = sample.source.size(sample.row)
        if self.steps and "left" not in self.steps[0]:  # every frame was brought to one size
            across, down = np.multiply(self.scale, self.stored_size)
            return across / width, down / height
        if stored == self.stored_size or self.mixed_sizes or sample.view.steps:
            return self.scale
        same_shape = math.isclose(width / height, self.size[0] / self.size[1], rel_tol=0.01)
        return (self.size[0] / width, self.size[1] / height) if same_shape else self.scale

    def _other_lens(self, sample: Sample) -> bool:
        """Image folders have no lens that we know of."""
        return self.undistorted and sample.scene is not None and not _is_undistorted(sample)

    def _require_lens_of(self, sample: Sample) -> None:
        if self._other_lens(sample):
            raise RequestError(
                f"The checkpoint was trained on undistorted frames, but {sample.key} is raw. "
                "Pass --undistort, or in Python use .undistorted()."
            )


def _is_undistorted(sample: Sample) -> bool:
    return sample.view.undistort or if_present(lambda: sample.camera.model) == "pinhole"


def _one_of_each_camera(dataset: Dataset) -> Dataset:
    groups = dataset.source.catalog.group_numbers(dataset.rows)
    return dataset[np.unique(groups, return_index=True)[1]]
