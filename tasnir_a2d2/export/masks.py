"""The instance masks that exports write."""

from devkit.arrays import UInt16s
from devkit.errors import if_present
from devkit.sample import Sample

DERIVED_INSTANCES = (
    "Without an instance file, each connected region of one sub-colour is an instance, "
    "so an object that a pole cuts in two counts twice."
)


def best_instances(sample: Sample) -> UInt16s | None:
    """The stored ones, or else those that A2D2's sub-colours give."""
    if "instances" in sample.modalities:
        return sample.instances()
    return if_present(lambda: sample.instances(derived=True))
