"""EXIF orientation: how to turn the files of a frame so that they fit each other.

Labelling tools draw on the upright image, while scripts that use Pillow see the stored pixels. So a
label or a NIR image has two possible readings, `upright` and `stored`. After a quarter turn, the
sizes show which one is right. Otherwise `dataset.toml` has to state it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

import numpy as np
from msgspec.structs import replace

from devkit.datasets.image_folder.labels import Labels
from devkit.datasets.image_folder.layout import Layout, LayoutError
from devkit.errors import DataError
from devkit.formats import images
from devkit.formats.images import UPRIGHT, ImageHeader, oriented_size
from devkit.storage import File, Store

_MEANINGS = {
    1: "none",
    2: "mirrored left to right",
    3: "turned by 180 degrees",
    4: "mirrored top to bottom",
    5: "transposed",
    6: "turned clockwise",
    7: "transposed and turned by 180 degrees",
    8: "turned anticlockwise",
}


def choose(
    store: Store, frame: Mapping[str, str], layout: Layout, labels: Labels | None = None
) -> dict[str, int]:
    """Choose the EXIF orientation to apply to each file of a frame.

    The frame is turned upright, unless its label and NIR were made for the stored pixels.

    Args:
        store: The store that holds the files.
        frame: The path of each file, by its role.
        layout: The folder's layout. Its `orientation` decides where the sizes do not.
        labels: The reader of the labels. Without it, a label of polygons is not considered.

    Returns:
        An EXIF orientation for each role whose file can be read.

    Raises:
        LayoutError: Both readings fit, and they give different results.
    """
    headers = _read_headers(store, frame, labels)
    image = headers["image"]
    is_registered = layout.registration is not None and "nir" in headers
    readings: dict[str, str] = {}
    for role in ("label", "nir"):
        if role not in headers:
            continue
        tags = {image.orientation, headers[role].orientation}
        if role == "nir" and is_registered and tags != {UPRIGHT}:
            fitting = ["upright", "stored"]  # a homography may be in the pixels of either
        else:
            fitting = _fitting_readings(role, headers[role], image, layout) if len(tags) > 1 else []
        if len(fitting) == 1:
            readings[role] = fitting[0]
        elif fitting and layout.orientation:
            readings[role] = layout.orientation
        elif fitting:
            _ask_for_orientation(store, frame, headers, role, layout)
    if is_registered and "nir" in readings:
        readings = dict.fromkeys(readings, readings["nir"])
    if (set(readings.values()) or {layout.orientation or "upright"}) == {"stored"}:
        return dict.fromkeys(headers, UPRIGHT)
    return {
        role: (image if readings.get(role) == "stored" else header).orientation
        for role, header in headers.items()
    }


def _read_headers(
    store: Store, frame: Mapping[str, str], labels: Labels | None
) -> dict[str, ImageHeader]:
    """Read the header of each file of a frame. For polygons, make one that holds their size."""
    headers = {"image": images.read_header(File(store, frame["image"]))}
    for role in frame.keys() - {"image"}:
        file = File(store, frame[role])
        with suppress(DataError):  # a damaged label must not stop the image from being read
            if role == "nir" or file.path.lower().endswith((".png", ".tif", ".tiff")):
                headers[role] = images.read_header(file)
            elif labels:
                height, width = labels.read(file, frame["image"])[0].shape
                headers[role] = ImageHeader((width, height), 1, np.dtype(np.uint8))
    return headers


def _fitting_readings(
    role: str, header: ImageHeader, image: ImageHeader, layout: Layout
) -> list[str]:
    """List the readings under which the size of a label or NIR file fits that of its image."""
    sizes = {
        "upright": [oriented_size(one.size, one.orientation) for one in (header, image)],
        "stored": [header.size, image.size],
    }
    return [
        reading
        for reading, (own, other) in sizes.items()
        if own == other
        or (role == "nir" and (layout.nir_stretch or images.is_same_shape(own, other)))
    ]


def _ask_for_orientation(
    store: Store,
    frame: Mapping[str, str],
    headers: dict[str, ImageHeader],
    role: str,
    layout: Layout,
) -> NoReturn:
    """Raise the `LayoutError` that asks which reading is right for a frame's label or NIR."""
    tagged, other = (role, "image") if headers["image"].orientation == UPRIGHT else ("image", role)
    tag = headers[tagged].orientation
    partner = "[registration]" if role == "nir" and layout.registration else frame[other]
    raise LayoutError(
        File(store, frame[tagged]),
        f"has the EXIF orientation {tag} ({_MEANINGS[tag]}), and the sizes do not tell whether "
        f'{partner} was made with this tag applied. State orientation = "upright" if it was, as '
        'in labelling tools, or orientation = "stored" if it fits the stored pixels',
        replace(layout, orientation="upright"),
    )
