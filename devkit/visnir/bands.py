"""The bands of image and NIR files: which of them are read, and what opening checks of them."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import cv2
import numpy as np
from msgspec.structs import replace

from devkit import images
from devkit.arrays import Array
from devkit.errors import DataError
from devkit.images import Header
from devkit.storage import File, Store
from devkit.unread import Unread
from devkit.visnir import bit_depth, orientation
from devkit.visnir.evidence import PROBED_FILES, spread
from devkit.visnir.labels import only_channel
from devkit.visnir.layout import NAME, Layout, LayoutError
from devkit.visnir.pairing import Pairing

_RGB = ["red", "green", "blue"]
_READ = (*_RGB, "grey", "nir")
_MEANT = {
    **dict(zip("rgbn", (*_RGB, "nir"), strict=True)),
    **dict.fromkeys(("mono", "pan", "vis", "visible"), "grey"),
    **dict.fromkeys(("ir", "infrared", "nearinfrared", "nearir"), "nir"),
}
_STAND_INS = {
    "red": ("red", "grey"),
    "green": ("green", "blue", "grey", "red"),
    "blue": ("blue", "green", "grey", "red"),
}
"""The bands that may fill each channel, the best first."""
_CHROMA_NOISE = 4  # of 255; what a lossy codec may add to a grey picture
_MOST_PROBED_FILES = 25


def read_bands(file: File, layout: Layout, role: str) -> tuple[Array, Header]:
    """Decode the bands of a file that make up the `image` or the `nir`, on their stored scale.

    Returns:
        (H, W) or (H, W, 3) values, and the header. NIR has three channels only if its file does,
        and `one_band` then makes one of them.
    """
    values, header = images.decode_bands(file.read(), file)
    names = _names(layout)
    if role == "nir" and "nir" not in names:
        return images.take_bands(values, _places_in_nir_file(values, layout, file)), header
    if not names and header.bands in (1, 3):
        return values, header
    if cause := _misfit(values, names):
        raise DataError(file, f"{cause}. Name each of its bands in {NAME}")
    names = names or (_RGB if header.bands > 2 else ["grey"])
    if role == "nir":
        return images.take_bands(values, [names.index("nir")]), header
    places = [names.index(next(filter(names.__contains__, _STAND_INS[color]))) for color in _RGB]
    return images.take_bands(values, places if len(set(places)) > 1 else places[:1]), header


def one_band(pixels: Array, file: File) -> Array:
    """(H, W) NIR, also from a file that repeats it in three channels."""
    if pixels.ndim == 2:
        return pixels
    if (grey := only_channel(pixels)) is not None:
        return grey
    if np.ptp(images.as_8_bits(pixels), axis=2).max() > _CHROMA_NOISE:
        raise DataError(
            file,
            "is in colour, but NIR has one band. If it is NIR, name the band in "
            f'{NAME}, as in nir_channel = "red"',
        )
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def is_stored_as_read(header: Header, layout: Layout) -> bool:
    """Whether any loader makes of an image file what we do."""
    is_in_order = _names(layout) in ([], _RGB if header.bands == 3 else ["grey"])
    return header.is_plain and is_in_order and bit_depth.is_full_scale(header, layout, "image")


def inspect_bands(store: Store, layout: Layout, pairing: Pairing) -> tuple[list[str], list[Unread]]:
    """Look at a few files, and return notes for `info` and the bands that are left unread.

    Raises:
        LayoutError: The bands, the scale or the orientation need a statement. Its suggestion
            answers all of these questions at once.
    """
    errors: list[LayoutError] = []
    while True:
        try:
            found = _inspect(store, layout, pairing)
            break
        except LayoutError as error:
            if any(error.suggestion == earlier.suggestion for earlier in errors):
                raise errors[0] from None
            errors.append(error)
            layout = error.suggestion
    if errors:
        causes = (e.cause if e.file == str(store) else f"{e.file} {e.cause}" for e in errors)
        raise LayoutError(store, ". Also, ".join(causes), layout)
    return found


def _inspect(store: Store, layout: Layout, pairing: Pairing) -> tuple[list[str], list[Unread]]:
    paths = {"image": pairing.paths("image")}
    nir_files = [
        f["nir"] for f in pairing.frames.values() if f.get("nir") not in (None, f["image"])
    ]
    _check_names(store, layout, has_nir_files=bool(nir_files))
    unread = _check_files(store, layout, paths["image"], has_nir_files=bool(nir_files))
    if nir := paths["image"] if "nir" in _names(layout) else nir_files:
        paths["nir"] = nir
    probes = {role: partial(_deep_pictures, store, paths[role], layout, role) for role in paths}
    notes = [*_name_notes(_names(layout)), *bit_depth.inspect(store, layout, probes)]
    for frame in spread([*pairing.frames.values()]):
        try:
            orientation.choose(store, frame, layout)
        except LayoutError:
            raise
        except DataError:
            continue
    return notes, unread


def _names(layout: Layout) -> list[str]:
    return [name.lower().replace("gray", "grey") for name in layout.bands or ()]


def _headers(store: Store, paths: Sequence[str]) -> Iterator[tuple[File, Header]]:
    """A damaged file fails its own frame, and not the opening."""
    for file in (File(store, path) for path in paths):
        with suppress(DataError):
            yield file, images.read_header(file)


def _deep_pictures(
    store: Store, paths: Sequence[str], layout: Layout, role: str, is_thorough: bool
) -> bit_depth.Pictures:
    """Decode some of the files whose format leaves their scale open."""
    probed = spread(paths, _MOST_PROBED_FILES if is_thorough else PROBED_FILES)
    for file, header in _headers(store, probed):
        if header.dtype != np.uint8 and not header.is_stretched:
            with suppress(DataError):
                yield read_bands(file, layout, role)


def _check_names(store: Store, layout: Layout, *, has_nir_files: bool) -> None:
    """Any name is allowed, but one that looks like a slip would leave its band unread."""
    names = _names(layout)
    present = {*names, *["nir"] * has_nir_files, *["grey"] * ("red" in names)}
    for place, name in enumerate(names):
        letters = "".join(filter(str.isalpha, name))
        close = difflib.get_close_matches(letters, _READ, n=1, cutoff=0.66)
        meant = _MEANT.get(letters) or next(iter(close), None)
        if name in _READ and name in names[:place]:
            cause, names[place] = f"bands names {name} twice", f"band {place + 1}"
        elif meant and meant not in present:
            cause = (
                f"bands has {name!r}, which is not read. Write {meant!r}, or 'other' for a band "
                "that is to be left out"
            )
            names[place] = meant
        else:
            continue
        raise LayoutError(store, cause, replace(layout, bands=names))
    if names and not {"red", "grey"}.intersection(names):
        spare = [name for name in ("blue", "green", *names) if name in names and name != "nir"]
        names[names.index(spare[0]) if spare else 0] = "red"
        cause = (
            "bands has neither red nor grey, which the image and NDVI need. Give one of these "
            "names to the visible band that is to stand in for red"
        )
        raise LayoutError(store, cause, replace(layout, bands=names))


def _name_notes(names: list[str]) -> Iterator[str]:
    if others := [name for name in names if name not in (*_READ, "alpha")]:
        yield f"bands that are named, but not read: {', '.join(others)}"
    if names and "grey" not in names and (absent := [c for c in _RGB if c not in names]):
        yield f"another band stands in for {' and '.join(absent)} in the images, and so in EVI"


def _check_files(
    store: Store, layout: Layout, paths: Sequence[str], *, has_nir_files: bool
) -> list[Unread]:
    """Compare the bands of some files of each format with their names."""
    names, by_ending = _names(layout), defaultdict(list)
    for path in paths:
        by_ending[path.rpartition(".")[2]].append(path)
    unread, misfit, misfit_files = list[str](), None, 0.0
    for group in by_ending.values():
        probed, with_fourth = spread(group), []
        for file, header in _headers(store, probed):
            if header.bands in ((len(names),) if names else (1, 3)):
                continue
            with suppress(DataError):
                values = images.decode_bands(file.read(), file)[0]
                if cause := _misfit(values, names):
                    misfit = misfit or (f"{file.path} {cause}", values)
                    misfit_files += len(group) / len(probed)
                elif not names and _count(values) == 4:
                    with_fourth.append(file.path)
        unread += group if len(with_fourth) == len(probed) else with_fourth
    fourth = "other" if has_nir_files else "nir"
    if misfit and 2 * misfit_files > len(paths):  # a few odd files fail their own frames
        suggestion = replace(layout, bands=_likely_names(misfit[1], names, fourth))
        raise LayoutError(store, f"{misfit[0]}. Name each band in bands", suggestion)
    remedy = (
        f"Name the bands in {NAME}, as in bands = {json.dumps([*_RGB, fourth])}. "
        'The name "alpha" leaves a band out.'
    )
    return Unread.of(store, unread, "with a fourth band (the first three are read as RGB)", remedy)


def _count(values: Array) -> int:
    """The number of bands, without an alpha band that is merely opaque."""
    count: int = np.atleast_3d(values).shape[2]
    if count in (1, 3):
        return count
    level = values[0, 0, -1]
    is_white = level in (255, 65535) or (level == 1 and values.dtype.kind == "f")
    return count - bool(is_white and (values[..., -1] == level).all())


def _misfit(values: Array, names: list[str]) -> str | None:
    """Say why the names, or the lack of them, do not fit a file. Alpha may be absent or unnamed."""
    stored = np.atleast_3d(values).shape[2]
    bands = f"{stored} band{'s' * (stored > 1)}"
    if not names:
        is_known = stored == 4 or _count(values) in (1, 3, 4)
        return None if is_known else f"has {bands}, so it is neither grey nor RGB"
    fits = stored in (len(names), len(names) - (names[-1] == "alpha"))
    return None if fits or _count(values) == len(names) else f"has {bands}, not {len(names)}"


def _is_transparency(band: Array) -> bool:
    return bool(((band == 0) | (band == band.max())).all())


def _likely_names(values: Array, names: list[str], fourth: str) -> list[str]:
    """Add names for the further bands, or begin anew if there are too many names."""
    count = _count(values)
    if not 0 < len(names) < count:
        names = ["grey"] if count < 3 else _RGB
    if count == len(names) + 1 and _is_transparency(values[..., count - 1]):
        return [*names, "alpha"]
    names = names if fourth in names else [*names, fourth]
    return [*names, *(f"band {place + 1}" for place in range(len(names), count))][:count]


def _places_in_nir_file(values: Array, layout: Layout, file: File) -> list[int]:
    count = np.atleast_3d(values).shape[2]
    if count in (3, 4):
        return [_RGB.index(layout.nir_channel)] if layout.nir_channel else [0, 1, 2]
    if count == 1 or (count == 2 and _is_transparency(values[..., 1])):
        return [0]
    raise DataError(
        file, f"has {count} bands, but NIR has one. Read it as the image, with bands in {NAME}"
    )
