"""Image and NIR files, brought to the scale and the channels that the indices assume."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from devkit import images
from devkit.arrays import Array
from devkit.errors import DataError
from devkit.storage import File, Store
from devkit.unread import Unread
from devkit.visnir.evidence import probe
from devkit.visnir.labels import only_channel
from devkit.visnir.layout import NAME, Layout
from devkit.visnir.pairing import Pairing

_CHANNELS = ("red", "green", "blue")
_CHROMA_NOISE = 4  # of 255; what a lossy codec may add to a grey picture
_SATURATED_14_BITS = 16_000  # many sensors clip a little below 16,383


def full_scale(pixels: Array, bits: int | None, file: File) -> Array:
    """16-bit pixels, stretched so that the sensor's white is 65535."""
    if bits in (None, 16) or pixels.dtype == np.uint8:
        return pixels
    white = (1 << bits) - 1
    if (peak := int(pixels.max())) > white:
        raise DataError(file, f"has values up to {peak}, more than the {bits} bits in {NAME}")
    table = np.rint(np.arange(white + 1) * (65535 / white)).astype(np.uint16)
    return np.asarray(table[pixels])


def one_band(pixels: Array, channel: str | None, file: File) -> Array:
    """(H, W) NIR, also from a file that repeats it in three channels."""
    if pixels.ndim == 2:
        return pixels
    if channel:
        return np.ascontiguousarray(pixels[..., _CHANNELS.index(channel)])
    if (grey := only_channel(pixels)) is not None:
        return grey
    if np.ptp(images.as_8_bits(pixels), axis=2).max() > _CHROMA_NOISE:
        raise DataError(
            file,
            "is in colour, but NIR has one band. If it is NIR, name the band in "
            f'{NAME}, as in nir_channel = "red"',
        )
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def inspect_bands(store: Store, layout: Layout, pairing: Pairing) -> tuple[list[str], list[Unread]]:
    """Look at a few files, and return notes for `info` and the bands that are left unread."""
    return list(depth_notes(store, layout, pairing)), []


def depth_notes(store: Store, layout: Layout, pairing: Pairing) -> Iterator[str]:
    """No file says how many of its 16 bits the sensor fills, so dim files need a statement.

    On a scale that the other camera does not share they would falsify every index: that raises.
    """
    guesses = {
        role: None if getattr(layout, f"{role}_bits") else _fewer_bits(store, paths)
        for role in ("image", "nir")
        if (paths := pairing.paths(role))
    }
    for role, bits in guesses.items():
        if bits:
            cause = f"the {role} files have 16 bits, but their values fit in {bits}"
            line = f"{role}_bits = {bits}"
            if len(set(guesses.values())) > 1:
                advice = layout.as_advice(f"{line}  # or 16, if they are merely dark")
                raise DataError(store, f"{cause}, which would falsify NDVI and EVI. {advice}")
            yield f"{cause}; {line} in {NAME} brings them to full scale"


def _fewer_bits(store: Store, paths: Sequence[str]) -> int | None:
    peak = 0
    for pixels in probe(store, paths, images.read):
        if pixels.dtype == np.uint8 or (peak := max(peak, int(pixels.max()))) >= 1 << 14:
            return None
    if peak >= _SATURATED_14_BITS:
        return 14
    return next((bits for bits in (8, 10, 12) if 0 < peak < 1 << bits), None)
