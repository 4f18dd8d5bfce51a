"""What a checkpoint says about itself. Needs no torch."""

import msgspec

from baselines.fingerprint import Probe, is_other_data
from baselines.geometry import Geometry
from baselines.recipes import Recipe
from baselines.selection import held_out
from devkit.dataset import Dataset
from devkit.errors import MissingError, RequestError
from devkit.taxonomy import Taxonomy

__all__ = ["FORMAT_VERSION", "Card", "Geometry"]

FORMAT_VERSION = 1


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
    fingerprint: tuple[Probe, ...] = ()

    @property
    def needs(self) -> tuple[str, ...]:
        """The modalities that the network reads."""
        return ("image", "nir") if self.recipe.nir else ("image",)

    def matched(self, dataset: Dataset, *, allow_other_classes: bool = False) -> Dataset:
        """`dataset` with the lens and, if none were chosen, the classes of training."""
        dataset = self.geometry.with_lens(dataset)
        if dataset.taxonomy.names == self.taxonomy.names:
            return dataset
        if self.taxonomy.mapping and not dataset.view.chosen:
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

    def seen(self, dataset: Dataset) -> list[str]:
        """The keys of training frames in `dataset`, and of other frames of their A2D2 scenes."""
        trained, keys = set(self.frames), dataset.keys()
        if not dataset.scenes:
            seen = [key for key in keys if key in trained]
            return [] if seen and is_other_data(self.fingerprint, dataset) else seen
        scenes = {key.partition("/")[0] for key in trained}.intersection(dataset.scenes)
        # A scheme may cut a scene in two on purpose, as that of A2D2's authors does.
        return [
            key
            for key, apart in zip(keys, held_out(dataset, self.split), strict=True)
            if key in trained or (key.partition("/")[0] in scenes and not apart)
        ]

    def require_unseen(self, dataset: Dataset) -> None:
        if seen := self.seen(dataset):
            what = "" if set(seen) <= set(self.frames) else "the scenes of "
            raise RequestError(
                f"The checkpoint was trained on {what}{len(seen):,} of these {len(dataset):,} "
                f"frames, such as {seen[0]}, so the score would flatter it. Choose another "
                "--split, or pass --allow-training-frames."
            )


def _described(taxonomy: Taxonomy) -> str:
    more = f", ... {len(taxonomy)} in all" if len(taxonomy) > 12 else ""
    return f"{taxonomy.name} ({', '.join(taxonomy.names[:12])}{more})"
