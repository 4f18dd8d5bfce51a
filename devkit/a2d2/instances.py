"""Instance ids, `class << 10 | index`."""

import cv2
import numpy as np

from devkit.arrays import UInt8s, UInt16s
from devkit.errors import MissingError
from devkit.taxonomy import Taxonomy

INDEX_BITS = 10
INSTANCE_CLASSES = {
    "Car": 1,
    "Pedestrian": 2,
    "Truck": 3,
    "Small vehicles": 4,
    "Utility vehicle": 5,
    "Bicycle": 6,
    "Tractor": 7,
}
_LAST_INDEX = (1 << INDEX_BITS) - 1


def derive_instances(label: UInt8s, taxonomy: Taxonomy) -> UInt16s:
    """Each connected region of one sub-colour is an instance, since touching objects differ.

    So an object that a pole cuts in two counts twice. Indices start at 1, and past 1,023 regions
    of a class, the rest share the last.
    """
    if taxonomy.name != "a2d2-55":
        raise MissingError(f"Instances come from A2D2's sub-colours, which {taxonomy.name} lacks.")
    instances = np.zeros(label.shape, np.uint16)
    counts = dict.fromkeys(INSTANCE_CLASSES.values(), 0)
    for label_id, name in enumerate(taxonomy.names):
        if not (kind := INSTANCE_CLASSES.get(name.rstrip(" 1234"))):
            continue
        mask = label == label_id
        if not mask.any():
            continue
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        area = np.s_[top : top + height, left : left + width]
        count, regions = cv2.connectedComponents(mask[area].view(np.uint8), connectivity=8)
        indices = np.minimum(regions[mask[area]] + counts[kind], _LAST_INDEX)
        instances[area][mask[area]] = indices + (kind << INDEX_BITS)
        counts[kind] += count - 1
    return instances
