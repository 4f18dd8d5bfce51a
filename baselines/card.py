"""What a checkpoint says about itself. Needs no torch."""

import logging

import msgspec

from baselines.block_split import BlockSplit
from baselines.fingerprint import Probe, is_other_data, renamed_frame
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
    block_split: BlockSplit | None = None
    """The split that training made, if the data had none."""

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

    def split_for(self, dataset: Dataset) -> BlockSplit | None:
        """The split that training made, if its keys still name the same frames in this data."""
        split = self.block_split
        if split is None or not split.covers(Dataset.whole(dataset.source)):
            return None
        return None if is_other_data(self.fingerprint, dataset) or self._renamed(dataset) else split

    def seen(self, dataset: Dataset) -> list[str]:
        """The keys of training frames in `dataset`, and of other frames of their A2D2 scenes.

        If training frames were renamed, any frame may be one of them.
        """
        trained, keys = set(self.frames), dataset.keys()
        if self._renamed(dataset):
            return keys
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
        if renamed := self._renamed(dataset):
            raise RequestError(
                f"The checkpoint was trained on {renamed[0]}, which is now {renamed[1]}. Since "
                "frames were renamed, any of them may be a training frame. Restore their names, "
                "train anew, or pass --allow-training-frames."
            )
        if seen := self.seen(dataset):
            what = "" if set(seen) <= set(self.frames) else "the scenes of "
            raise RequestError(
                f"The checkpoint was trained on {what}{len(seen):,} of these {len(dataset):,} "
                f"frames, such as {seen[0]}, so the score would flatter it. Choose another "
                "--split, or pass --allow-training-frames."
            )
        if self.block_split and (namesakes := set(self.frames).intersection(dataset.keys())):
            logging.getLogger("tasnir_a2d2").warning(
                f"{min(namesakes)} has the key of a training frame but another picture, so this "
                "counts as other data, and the run's split is not used."
            )

    def _renamed(self, dataset: Dataset) -> tuple[str, str] | None:
        """A split that only the run records is lost when files are renumbered or moved."""
        return None if dataset.scenes else renamed_frame(self.fingerprint, self.frames, dataset)


def _described(taxonomy: Taxonomy) -> str:
    more = f", ... {len(taxonomy)} in all" if len(taxonomy) > 12 else ""
    return f"{taxonomy.name} ({', '.join(taxonomy.names[:12])}{more})"
