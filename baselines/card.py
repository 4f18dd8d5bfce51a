"""What a checkpoint says about itself. Needs no torch."""

import math
from typing import Self

import msgspec

from baselines.recipes import Recipe
from devkit.dataset import Dataset
from devkit.errors import MissingError, RequestError
from devkit.images import Size
from devkit.sample import Sample
from devkit.taxonomy import Taxonomy
from devkit.view import Resize

FORMAT_VERSION = 1


class Geometry(msgspec.Struct, frozen=True):
    """The pixels that a network was trained on, going by the first frame."""

    stored_size: Size
    size: Size
    scale: tuple[float, float]
    """Training pixels for each stored pixel, across and down."""
    undistorted: bool

    @classmethod
    def of(cls, sample: Sample) -> Self:
        stored = sample.source.size(sample.row)
        window = sample.view.window(*stored)
        scale = float(1 / window.step_u), float(1 / window.step_v)
        return cls(stored, sample.size, scale, sample.view.undistort)

    def input_size(self, sample: Sample) -> Size:
        """The size at which things look as large as in training, unless the view chose one."""
        width, height = sample.size
        if any(isinstance(step, Resize) for step in sample.view.steps):
            return width, height
        if sample.source.size(sample.row) == self.stored_size:
            return max(1, round(width * self.scale[0])), max(1, round(height * self.scale[1]))
        same_shape = math.isclose(width / height, self.size[0] / self.size[1], rel_tol=0.01)
        return self.size if same_shape and not sample.view.steps else (width, height)


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """A network's recipe, classes and geometry, and the frames that it has seen."""

    format_version: int = FORMAT_VERSION
    recipe: Recipe
    taxonomy: Taxonomy
    geometry: Geometry
    split: str
    step: int = 0
    """How many of the recipe's steps lie behind these weights."""
    validation_miou: float | None = None
    frames: tuple[str, ...]
    """The keys of the training frames."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The modalities that the network reads."""
        return ("image", "nir") if self.recipe.nir else ("image",)

    def matched(self, dataset: Dataset, *, allow_other_classes: bool = False) -> Dataset:
        """`dataset` with the network's classes, merged as in training if none were chosen."""
        if dataset.taxonomy.names == self.taxonomy.names:
            return dataset
        if self.taxonomy.mapping and dataset.view.taxonomy == dataset.source.default_view.taxonomy:
            try:
                return dataset.relabeled(self.taxonomy)
            except RequestError:
                pass
        if not allow_other_classes:
            raise RequestError(
                f"The checkpoint has the classes {_described(self.taxonomy)}, but the data has "
                f"{_described(dataset.taxonomy)}. Map the data's with --taxonomy, or match "
                "them by name with --allow-other-classes."
            )
        if not set(dataset.taxonomy.names) & set(self.taxonomy.names):
            raise MissingError(f"The data has none of the classes {_described(self.taxonomy)}.")
        return dataset

    def require_unseen(self, dataset: Dataset) -> None:
        if seen := sorted(set(self.frames).intersection(dataset.keys())):
            raise RequestError(
                f"The checkpoint was trained on {len(seen):,} of these {len(dataset):,} frames, "
                f"such as {seen[0]}, so the score would flatter it. Choose another --split, or "
                "pass --allow-training-frames."
            )


def _described(taxonomy: Taxonomy) -> str:
    more = f", ... {len(taxonomy)} in all" if len(taxonomy) > 12 else ""
    return f"{taxonomy.name} ({', '.join(taxonomy.names[:12])}{more})"
