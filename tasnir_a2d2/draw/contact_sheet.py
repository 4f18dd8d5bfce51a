"""The contact sheet, which shows many frames as small images with their keys."""

import math
import textwrap

import numpy as np

from devkit.arrays import UInt8s
from devkit.errors import DataError, if_present
from devkit.formats.images import as_8_bits, as_rgb
from devkit.reporting import progress_bar
from tasnir_a2d2.draw import canvas, overlays
from tasnir_a2d2.draw.moments import Moment, Playback

_MAX_FRAMES, _MAX_COLUMNS = 96, 8
_PAGE_WIDTH, _MAX_TILE_WIDTH = 1920, 480


def contact_sheet(playback: Playback, labels: bool = False) -> tuple[UInt8s, int, dict[str, str]]:
    """Draw up to 96 evenly spaced frames in a grid. A damaged frame shows its error instead.

    Args:
        playback: The frames. Those with predictions show their errors.
        labels: Blend each frame's label over its image.

    Returns:
        The (H, W, 3) uint8 RGB page, the number of frames that it shows, and the error of each
        damaged frame by its key.
    """
    dataset = playback.dataset
    count = min(len(dataset), _MAX_FRAMES)
    shown = dataset[np.linspace(0, len(dataset) - 1, count).round().astype(int)]
    columns = min(_MAX_COLUMNS, math.ceil(math.sqrt(count)))
    width = min(_MAX_TILE_WIDTH, _PAGE_WIDTH // columns - canvas.GAP)
    images, failed = {}, {}
    with progress_bar("drawing", count) as advance:
        for sample in shown:
            try:
                images[sample.key] = _thumbnail(playback.moment_of(sample), width, labels)
            except DataError as error:
                failed[sample.key] = str(error)
            advance(1)
    height = max((len(image) for image in images.values()), default=width * 5 // 8)
    images |= {key: _message(error, width, height) for key, error in failed.items()}
    tiles = [_captioned(images[sample.key], sample.key, width, height) for sample in shown]
    body, title = canvas.grid(tiles, columns), f"{len(dataset):,} frame{'s' * (count > 1)}"
    if count < len(dataset):
        title = f"{count} evenly spaced frames of {len(dataset):,}"
    return canvas.page([canvas.heading(title, body.shape[1]), body]), count - len(failed), failed


def _thumbnail(moment: Moment, side: int, labels: bool) -> UInt8s:
    """Draw a frame's image or, without one, its NIR, label or lidar."""
    sample, has = moment.sample, set(moment.sample.modalities)
    if moment.task:
        small = overlays.fitted(sample, side)
        return moment.annotated(overlays.image_or_blank(small), small, "errors")
    if not has & {"image", "nir", "label"}:
        lidar = if_present(lambda: overlays.lidar_overlay(overlays.fitted(sample, side)))
        return _message("no image", side, side * 5 // 8) if lidar is None else lidar
    small = overlays.fitted(sample, side)
    is_nir = "nir" in has and "image" not in has
    image = as_rgb(as_8_bits(small.nir())) if is_nir else overlays.image_or_blank(small)
    has_pixels = bool(has & {"image", "nir"})
    if "label" in has and (labels or not has_pixels):
        return overlays.with_label(image, small.label(), small.taxonomy, 0.6 if has_pixels else 1)
    return image


def _message(text: str, width: int, height: int) -> UInt8s:
    image, rows = canvas.blank(width, height), max(1, (height - 12) // 17)
    # A long error starts with a path, so its end is the part that gives the cause.
    for number, line in enumerate(textwrap.wrap(text, width // 8)[-rows:]):
        canvas.write(image, line, 6, 6 + 17 * number, 13, canvas.FAINT)
    return image


def _captioned(image: UInt8s, key: str, width: int, height: int) -> UInt8s:
    tile = canvas.blank(width, height + 20, canvas.BACKGROUND)
    tile[:height] = canvas.letterboxed(image, width, height)
    canvas.write(tile, canvas.shortened(key, width, 13), 0, height + 2, 13)
    return tile
