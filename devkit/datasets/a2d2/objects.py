"""The measure that lists a frame's instances. `stats` caches it beside those of the table."""

from devkit.core.sample import Sample
from devkit.core.table.measures import Measure, Record, areas
from devkit.datasets.a2d2.instances import INDEX_BITS, is_crowd, remnants_as_crowd
from devkit.errors import if_present


def _read_objects(sample: Sample) -> Record:
    """List the class of each instance, from the instance file or else from the label."""
    if "instances" in sample.modalities:
        origin, values = "instances", list(areas(sample.instances()))
    elif (derived := if_present(lambda: sample.instances(derived=True))) is not None:
        origin = "derived_instances"
        values = [value for value in areas(remnants_as_crowd(derived)) if not is_crowd(value)]
    else:
        return {}
    return {"origin": origin, "classes": [value >> INDEX_BITS for value in values if value]}


_FILES = "label", "instances"
OBJECTS = Measure("objects", _read_objects, _FILES, _FILES, uses_pixels=True)
