"""The bands of image and NIR files: which of them are read, and what opening checks of them.

Stored values brought to full scale, and the question of which value is white.
"""

import difflib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from devkit.arrays import Array, Bools
from devkit.datasets.image_folder import orientation
from devkit.datasets.image_folder.labels import only_channel
from devkit.datasets.image_folder.layout import NAME, Layout, LayoutError
from devkit.datasets.image_folder.pairing import PROBED_FILES, Pairing, spread
from devkit.errors import DataError
from devkit.formats import images
from devkit.formats.images import ImageHeader
from devkit.storage import File, Store
from devkit.storage.accounting import Unread

PIXEL_TYPES = (np.uint8, np.uint16)
"""The types that samples give. Files of other types are converted to uint16."""

Pictures = Iterable[tuple[Array, ImageHeader]]

_SENSOR_BITS = (8, 10, 12, 14)
_BITS_OF_MAX_SAMPLE_VALUE: dict[float | None, int] = {1023: 10, 4095: 12, 16383: 14}
_USUAL_WHITES = (2, 255, 1023, 4095, 10_000, 16_383, 65_535)
_SATURATED = 0.97  # of a sensor's range; many clip a little below its top
_MOST_CLIPPED = 0.05  # of the values; reflectance passes 1 on highlights
_DIMMEST_FLOAT = 1 / 64  # of white
_MOST_NEGATIVE = -0.1  # of white; reflectance is a little below 0 in shadows and on water
_NO_DATA_BELOW = -9998  # -9999, -10000 and -32767 are the usual marks


class _Guess(NamedTuple):
    """What the values of the image files, or of the NIR files, suggest."""

    peak: float | None = None
    """The largest value, if the files leave their scale open."""
    bits: int | None = None
    """For 16-bit files, the fewer bits that all values fit in."""
    odd_type: np.dtype[Any] | None = None
    """The type of files such as float ones, if their values do not run from 0 to 1."""


def statement(layout: Layout, role: str) -> tuple[int | None, float | None]:
    """The bits and the white value that are stated. A NIR band defaults to those of its file."""
    if role == "nir" and (layout.nir_bits or layout.nir_white or not _has_nir_band(layout)):
        return layout.nir_bits, layout.nir_white
    return layout.image_bits, layout.image_white


def is_full_scale(header: ImageHeader, layout: Layout, role: str) -> bool:
    """Whether `full_scale` leaves the values of this file as they are."""
    if header.dtype == np.uint8 or header.is_stretched:
        return True
    bits, white = statement(layout, role)
    bits = bits or _BITS_OF_MAX_SAMPLE_VALUE.get(header.max_sample_value, 16)
    return header.dtype == np.uint16 and bits == 16 and not white


def full_scale(
    values: Array, header: ImageHeader, layout: Layout, role: str, file: object
) -> Array:
    """Give uint8 values as they are, and any others as uint16 with white at 65535."""
    if is_full_scale(header, layout, role):
        return values
    bits, white = statement(layout, role)
    if white or header.dtype != np.uint16:
        white = white or (1 << (bits or 1)) - 1
        return _scaled(_measured(values, header), white, layout, role, file)
    if bits and (peak := int(values.max())) >> bits:
        raise DataError(file, f"has values up to {peak}, more than the {bits} bits in {NAME}")
    bits = bits or _tagged_bits(values, header)
    return images.stretched(values, bits) if bits else values


def missing(values: Array, header: ImageHeader) -> Bools:
    """Where a file of floats or signed integers marks that it has no value."""
    is_missing = ~np.isfinite(values) | (values < _NO_DATA_BELOW)
    if header.no_data is not None:
        with np.errstate(over="ignore"):  # the mark may be too large for the file's type
            is_missing |= values == header.no_data
    return np.asarray(is_missing)


def inspect(
    where: object, layout: Layout, probes: Mapping[str, Callable[[bool], Pictures]]
) -> list[str]:
    """Check that the scale of the files is known, and return notes for `info`.

    No file says how many of its 16 bits the sensor fills. Dim files on a scale that the other
    camera does not share would falsify every index, so they need a statement.

    Args:
        where: The folder, for messages.
        layout: What is stated already.
        probes: For `image` and, if there is any, `nir`: a function that decodes some of the files
            that have more than 8 bits. It decodes more of them if it is called with True.

    Raises:
        LayoutError: The files do not determine their scale.
    """
    for is_thorough in (False, True):  # a few dark frames should raise no alarm
        guesses = {
            role: _Guess() if any(statement(layout, role)) else _guess(probe(is_thorough))
            for role, probe in probes.items()
        }
        if not any(guess.odd_type for guess in guesses.values()) and _agree(guesses, layout):
            return [
                f"{_dimness(role, bits)}; {role}_bits = {bits} in {NAME} brings them to full scale"
                for role, (_, bits, _) in guesses.items()
                if bits
            ]
    if odd := {role: guess for role, guess in guesses.items() if guess.odd_type}:
        raise _unknown_white(where, layout, odd, guesses)
    dim = {role: guess.bits for role, guess in guesses.items() if guess.bits}
    keys = {f"{role}_bits": bits for role, bits in dim.items()}
    cause = (
        f"{', and '.join(map(_dimness, dim, dim.values()))}, which would falsify NDVI and EVI. "
        f"State the sensor's bits in {' and '.join(keys)}, or 16 if the files are merely dark"
    )
    if _has_nir_band(layout) and not any(statement(layout, "nir")):
        keys.setdefault("nir_bits", 16)  # it would follow image_bits
    raise LayoutError(where, cause, replace(layout, **keys))


def _has_nir_band(layout: Layout) -> bool:
    return "nir" in map(str.lower, layout.bands or ())


def _tagged_bits(values: Array, header: ImageHeader) -> int | None:
    """MaxSampleValue counts only as a sensor's limit, since some programs put the peak there."""
    bits = _BITS_OF_MAX_SAMPLE_VALUE.get(header.max_sample_value)
    return bits if bits and not int(values.max()) >> bits else None


def _measured(values: Array, header: ImageHeader) -> Array:
    """The values, with 0 for the missing ones."""
    return values if header.dtype in PIXEL_TYPES else np.where(missing(values, header), 0, values)


def _is_many(where: Bools, values: Array) -> bool:
    return bool(np.count_nonzero(where) > _MOST_CLIPPED * np.count_nonzero(values))


def _scaled(values: Array, white: float, layout: Layout, role: str, file: object) -> Array:
    with np.errstate(over="ignore"):
        shares = np.divide(values, white, dtype=np.float32)
    if _is_many(shares < _MOST_NEGATIVE, shares):
        raise DataError(file, f"has values down to {values.min():g}, so it holds no brightness")
    if _is_many(shares > 1, shares):
        peak = float(values.max())
        cause = f"has values up to {peak:g}, but white is {white:g}. State it in {role}_white"
        raise LayoutError(file, cause, replace(layout, **{f"{role}_white": _usual_white(peak)}))
    return np.asarray(np.rint(shares.clip(0, 1) * np.float32(65535)), np.uint16)


def _usual_white(peak: float) -> float:
    if peak < _DIMMEST_FLOAT:
        return peak
    return next((white for white in _USUAL_WHITES if peak <= white), peak)


def _guess(pictures: Pictures) -> _Guess:
    peak, bits_in_header, is_widened = 0.0, None, True
    other_type, other_peak, is_above_1 = None, 0.0, False
    for values, header in pictures:
        if header.dtype != np.uint16:
            values, other_type = _measured(values, header), header.dtype
            other_peak = max(other_peak, float(values.max()))
            is_above_1 |= _is_many(values > 1, values)
        elif not _tagged_bits(values, header):
            if (peak := max(peak, float(values.max()))) >= 1 << 15:
                break
            bits_in_header = header.significant_bits
            is_widened = is_widened and not (values % 257).any()  # as 8 bits become 16
    if is_above_1 or 0 < other_peak < _DIMMEST_FLOAT:
        return _Guess(other_peak, odd_type=other_type)
    # A PNG with sBIT should fill its range, and does if it has values beyond these bits.
    depths = (bits_in_header,) if bits_in_header in range(8, 16) else _SENSOR_BITS
    bits = next((bits for bits in depths if bits and peak < 1 << bits), None)
    return _Guess(peak or None, None if is_widened else bits)


def _agree(guesses: Mapping[str, _Guess], layout: Layout) -> bool:
    """Whether image and NIR seem to be on one scale."""
    image, nir = guesses["image"], guesses.get("nir")
    if nir is None or image.bits == nir.bits:
        return True
    if not (image.peak and nir.peak):
        return False
    if any(bits and peak and peak >= _SATURATED * (1 << bits) for peak, bits, _ in (image, nir)):
        return False
    # The bands of one file mostly share a scale, and plants are far brighter in NIR.
    return 1 / 2 <= nir.peak / image.peak <= (8 if _has_nir_band(layout) else 2)


def _dimness(role: str, bits: int) -> str:
    return f"the {role} files have 16 bits, but their values fit in {bits}"


def _unknown_white(
    where: object, layout: Layout, odd: Mapping[str, _Guess], guesses: Mapping[str, _Guess]
) -> LayoutError:
    peak = max(guess.peak or 0 for guess in odd.values())
    types = " and ".join(sorted({str(guess.odd_type) for guess in odd.values()}))
    keys = [f"{role}_white" for role in (guesses if _has_nir_band(layout) else odd)]
    cause = (
        f"the {' and '.join(odd)} files hold {types} values up to {peak:g}, and do not say which "
        f"value is white. State it in {' and '.join(keys)}"
    )
    return LayoutError(where, cause, replace(layout, **dict.fromkeys(keys, _usual_white(peak))))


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


def read_bands(file: File, layout: Layout, role: str) -> tuple[Array, ImageHeader]:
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


def is_stored_as_read(header: ImageHeader, layout: Layout) -> bool:
    """Whether any loader makes of an image file what we do."""
    is_in_order = _names(layout) in ([], _RGB if header.bands == 3 else ["grey"])
    return header.is_plain and is_in_order and is_full_scale(header, layout, "image")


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
    notes = [*_name_notes(_names(layout)), *inspect(store, layout, probes)]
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


def _headers(store: Store, paths: Sequence[str]) -> Iterator[tuple[File, ImageHeader]]:
    """A damaged file fails its own frame, and not the opening."""
    for file in (File(store, path) for path in paths):
        with suppress(DataError):
            yield file, images.read_header(file)


def _deep_pictures(
    store: Store, paths: Sequence[str], layout: Layout, role: str, is_thorough: bool
) -> Pictures:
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
