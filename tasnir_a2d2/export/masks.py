"""The instance masks that exports write."""

from dataclasses import dataclass

from devkit.a2d2.instances import has_sub_colors, is_crowd, remnants_as_crowd, without_crowds
from devkit.arrays import UInt16s
from devkit.dataset import Dataset
from devkit.errors import if_present
from devkit.sample import Sample


@dataclass(frozen=True)
class InstanceMasks:
    """The objects and crowd regions of a sample. Only derived instances have crowd regions."""

    values: UInt16s
    """(H, W) `class << 10 | index` of objects and crowd regions alike, and 0 elsewhere."""
    derived: bool
    """Whether they come from the label, because the frame has no instance file."""

    def is_crowd(self, value: int) -> bool:
        """Whether this one of `values` is a crowd region."""
        return self.derived and is_crowd(value)

    def objects(self) -> UInt16s:
        """(H, W) `values`, with 0 in the crowd regions."""
        return without_crowds(self.values) if self.derived else self.values


def instance_masks(sample: Sample) -> InstanceMasks | None:
    """The stored instances, or else the derived ones, or None if the label has no sub-colours.

    A derived object of which the view leaves only a few pixels becomes a crowd region.
    """
    if "instances" in sample.modalities:
        return InstanceMasks(sample.instances(), derived=False)
    derived = if_present(lambda: sample.instances(derived=True))
    return None if derived is None else InstanceMasks(remnants_as_crowd(derived), derived=True)


def derivation_notes(dataset: Dataset) -> tuple[str, ...]:
    """Say how many frames get derived instances, if any do."""
    labelled = dataset.select(has="label")
    count = len(labelled) - len(labelled.select(has="instances"))
    if not count or not has_sub_colors(labelled.stored_taxonomy):
        return ()
    return (
        f"The instances of {count:,} of {len(labelled):,} labelled frames are derived from the "
        "label, because they have no instance file. Very small objects and undecided pieces "
        "become crowd regions. A2D2's own instances are in camera_lidar_semantic_instance.",
    )


def best_instances(sample: Sample) -> UInt16s | None:
    """The objects of `instance_masks`, for formats in which a crowd region has no instance."""
    masks = instance_masks(sample)
    return masks.objects() if masks else None
