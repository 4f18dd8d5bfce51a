"""EXIF orientation: how to turn the files of a frame so that they fit each other.

Labelling tools draw on the upright picture, while scripts that use Pillow see the stored pixels.
The sizes tell which it was after a quarter turn. Otherwise `dataset.toml` has to say it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from devkit.datasets.image_folder.layout import Layout, LayoutError
from devkit.errors import DataError
from devkit.formats import images
from devkit.formats.images import UPRIGHT, ImageHeader, oriented_size
from devkit.storage import File, Store

if TYPE_CHECKING:
    from devkit.datasets.image_folder.labels import Labels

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


def is_picture(label: File) -> bool:
    """Whether a label is an image file, which may have a tag, and not a list of polygons."""
    return label.path.lower().endswith((".png", ".tif", ".tiff"))


def choose(
    store: Store, frame: Mapping[str, str], layout: Layout, labels: "Labels | None" = None
) -> dict[str, int]:
    """Choose the orientation to apply to each file of a frame.

    The frame is upright, unless its label and NIR were made for the stored pixels.

    Args:
        store: Where the files lie.
        frame: The path of each role.
        layout: Its `orientation` decides where the sizes do not.
        labels: What reads polygons. Without it, a label of polygons is not looked at.

    Returns:
        An EXIF orientation for each role whose file can be read.

    Raises:
        LayoutError: Both readings fit, and they give different results.
    """
    headers = _headers(store, frame, labels)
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
            fitting = _fitting(role, headers[role], image, layout) if len(tags) > 1 else []
        if len(fitting) == 1:
            readings[role] = fitting[0]
        elif fitting and layout.orientation:
            readings[role] = layout.orientation
        elif fitting:
            raise _ambiguity(store, frame, headers, role, layout)
    if is_registered and "nir" in readings:
        readings = dict.fromkeys(readings, readings["nir"])
    if (set(readings.values()) or {layout.orientation or "upright"}) == {"stored"}:
        return dict.fromkeys(headers, UPRIGHT)
    return {
        role: (image if readings.get(role) == "stored" else header).orientation
        for role, header in headers.items()
    }


def _headers(
    store: Store, frame: Mapping[str, str], labels: "Labels | None"
) -> dict[str, ImageHeader]:
    headers = {"image": images.read_header(File(store, frame["image"]))}
    for role in frame.keys() - {"image"}:
        file = File(store, frame[role])
        with suppress(DataError):  # a damaged label fails when it is read, and spares the image
            if role == "nir" or is_picture(file):
                headers[role] = images.read_header(file)
            elif labels:
                height, width = labels.read(file, frame["image"]).shape
                headers[role] = ImageHeader((width, height), 1, np.dtype(np.uint8))
    return headers


def _fitting(role: str, header: ImageHeader, image: ImageHeader, layout: Layout) -> list[str]:
    """The readings under which the size of a label or NIR file fits that of its image."""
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


def _ambiguity(
    store: Store,
    frame: Mapping[str, str],
    headers: dict[str, ImageHeader],
    role: str,
    layout: Layout,
) -> LayoutError:
    tagged, other = (role, "image") if headers["image"].orientation == UPRIGHT else ("image", role)
    tag = headers[tagged].orientation
    partner = "[registration]" if role == "nir" and layout.registration else frame[other]
    return LayoutError(
        File(store, frame[tagged]),
        f"has the EXIF orientation {tag} ({_MEANINGS[tag]}), and the sizes do not tell whether "
        f'{partner} was made with this tag applied. State orientation = "upright" if it was, as '
        'in labelling tools, or orientation = "stored" if it fits the stored pixels',
        replace(layout, orientation="upright"),
    )
