"""The bands of image and NIR files, and the scale of their values.

Reading a frame selects the bands by their names, and scales the values so that white is the largest
value of uint8 or uint16. Opening a folder probes a few files, and asks for a setting in
`dataset.toml` if the files do not determine their bands, their scale or their orientation.
"""

import difflib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import cv2
import numpy as np
from msgspec.structs import replace

from devkit.arrays import Array, Bools
from devkit.datasets.image_folder import orientation
from devkit.datasets.image_folder.layout import LAYOUT_FILE, Layout, LayoutError
from devkit.datasets.image_folder.pairing import PROBED_FILES, Pairing, probe, spread
from devkit.errors import DataError
from devkit.formats import images
from devkit.formats.images import ImageHeader
from devkit.storage import File, Store
from devkit.storage.accounting import Unread

PIXEL_TYPES = (np.uint8, np.uint16)
"""The types that samples give. Files of other types are converted to uint16."""

_DecodedFiles = Iterable[tuple[Array, ImageHeader]]

_SENSOR_BITS = (8, 10, 12, 14)
_BITS_OF_MAX_SAMPLE_VALUE: dict[float | None, int] = {1023: 10, 4095: 12, 16383: 14}
_USUAL_WHITES = (2, 255, 1023, 4095, 10_000, 16_383, 65_535)
_SATURATED = 0.97  # of a sensor's range; many clip a little below its top
_MAX_CLIPPED = 0.05  # of the values; reflectance passes 1 on highlights
_DIMMEST_FLOAT = 1 / 64  # of white
_MOST_NEGATIVE = -0.1  # of white; reflectance is a little below 0 in shadows and on water
_NO_DATA_BELOW = -9998  # -9999, -10000 and -32767 are the usual marks

_RGB = ["red", "green", "blue"]
_READ_BANDS = (*_RGB, "grey", "nir")
_BAND_ALIASES = {
    **dict(zip("rgbn", (*_RGB, "nir"), strict=True)),
    **dict.fromkeys(("mono", "pan", "vis", "visible"), "grey"),
    **dict.fromkeys(("ir", "infrared", "nearinfrared", "nearir"), "nir"),
}
_SUBSTITUTES = {
    "red": ("red", "grey"),
    "green": ("green", "blue", "grey", "red"),
    "blue": ("blue", "green", "grey", "red"),
}
"""The bands that may fill each channel of the image, in order of preference."""
_CHROMA_NOISE = 4  # of 255; what a lossy codec may add to a grey image
_MAX_PROBED_FILES = 25


class _ScaleGuess(NamedTuple):
    """The scale that the values of some image files, or of some NIR files, suggest."""

    peak: float | None = None
    """The largest value, if the files do not declare their scale."""
    bits: int | None = None
    """The smaller bit depth that all values of 16-bit files fit in, if there is one."""
    unscaled_type: np.dtype[Any] | None = None
    """The type of files that are not uint8 or uint16, if their values do not run from 0 to 1."""


def read_bands(
    file: File, layout: Layout, role: str, header: ImageHeader | None = None
) -> tuple[Array, ImageHeader]:
    """Decode the bands of a file that make up the `image` or the `nir`, on their stored scale.

    Args:
        file: The image file.
        layout: The folder's layout, which may name the bands.
        role: `image` or `nir`.
        header: The file's header, if it was read before.

    Returns:
        The (H, W) or (H, W, 3) values, and the header. NIR has three channels only if its file
        does, and `one_band` then reduces them to one.

    Raises:
        DataError: The file is damaged, or its bands do not fit their names.
    """
    values, header = images.decode_bands(file.read(), file, header)
    names = _band_names(layout)
    if role == "nir" and "nir" not in names:
        return images.take_bands(values, _nir_band_indices(values, layout, file)), header
    if not names and header.bands in (1, 3):
        return values, header
    if cause := _name_mismatch(values, names):
        raise DataError(file, f"{cause}. Name each of its bands in {LAYOUT_FILE}")
    names = names or (_RGB if header.bands > 2 else ["grey"])
    if role == "nir":
        return images.take_bands(values, [names.index("nir")]), header
    places = [names.index(next(filter(names.__contains__, _SUBSTITUTES[color]))) for color in _RGB]
    return images.take_bands(values, places if len(set(places)) > 1 else places[:1]), header


def one_band(pixels: Array, file: File) -> Array:
    """Return NIR pixels as (H, W), also if the file repeats them in three channels."""
    if pixels.ndim == 2:
        return pixels
    if (grey := images.only_channel(pixels)) is not None:
        return grey
    if np.ptp(images.as_8_bits(pixels), axis=2).max() > _CHROMA_NOISE:
        raise DataError(
            file,
            "is in colour, but NIR has one band. If it is NIR, name the band in "
            f'{LAYOUT_FILE}, as in nir_channel = "red"',
        )
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def is_stored_as_read(header: ImageHeader, layout: Layout) -> bool:
    """Return whether any library decodes an image file to the same pixels as this reader."""
    is_in_order = _band_names(layout) in ([], _RGB if header.bands == 3 else ["grey"])
    return header.is_plain and is_in_order and _is_full_scale(header, layout, "image")


def _band_names(layout: Layout) -> list[str]:
    """Return the band names of a layout in lower case, with `grey` for `gray`."""
    return [name.lower().replace("gray", "grey") for name in layout.bands or ()]


def _nir_band_indices(values: Array, layout: Layout, file: File) -> list[int]:
    """Choose the bands to read from a separate NIR file."""
    count = np.atleast_3d(values).shape[2]
    if count in (3, 4):
        return [_RGB.index(layout.nir_channel)] if layout.nir_channel else [0, 1, 2]
    if count == 1 or (count == 2 and _is_transparency(values[..., 1])):
        return [0]
    advice = f"Read it as the image, and name its bands in {LAYOUT_FILE}"
    raise DataError(file, f"has {count} bands, but NIR has one. {advice}")


def _name_mismatch(values: Array, names: list[str]) -> str | None:
    """Describe how a file's bands contradict their names, or return None. Alpha is optional."""
    stored = np.atleast_3d(values).shape[2]
    bands = f"{stored} band{'s' * (stored > 1)}"
    if not names:
        is_known = stored == 4 or _band_count(values) in (1, 3, 4)
        return None if is_known else f"has {bands}, so it is neither grey nor RGB"
    fits = stored in (len(names), len(names) - (names[-1] == "alpha"))
    return None if fits or _band_count(values) == len(names) else f"has {bands}, not {len(names)}"


def _band_count(values: Array) -> int:
    """Count the bands of an image, without an alpha band that is fully opaque."""
    count: int = np.atleast_3d(values).shape[2]
    if count in (1, 3):
        return count
    level = values[0, 0, -1]
    is_white = level in (255, 65535) or (level == 1 and values.dtype.kind == "f")
    return count - bool(is_white and (values[..., -1] == level).all())


def _is_transparency(band: Array) -> bool:
    """Return whether a band holds only 0 and one other value, as an alpha mask does."""
    return bool(((band == 0) | (band == band.max())).all())


def full_scale(
    values: Array, header: ImageHeader, layout: Layout, role: str, file: object
) -> Array:
    """Return uint8 values unchanged, and scale all others to uint16 with white at 65535."""
    if _is_full_scale(header, layout, role):
        return values
    bits, white = _stated_scale(layout, role)
    if white or header.dtype != np.uint16:
        white = white or (1 << (bits or 1)) - 1
        return _scaled(_missing_as_zero(values, header), white, layout, role, file)
    if bits and (peak := int(values.max())) >> bits:
        cause = f"has values up to {peak}, more than the {bits} bits in {LAYOUT_FILE}"
        raise DataError(file, cause)
    bits = bits or _tagged_bits(values, header)
    return images.stretched(values, bits) if bits else values


def missing(values: Array, header: ImageHeader) -> Bools:
    """Return the mask of the no-data values in a file of floats or signed integers."""
    is_missing = ~np.isfinite(values) | (values < _NO_DATA_BELOW)
    if header.no_data is not None:
        with np.errstate(over="ignore"):  # the mark may be too large for the file's type
            is_missing |= values == header.no_data
    return np.asarray(is_missing)


def _stated_scale(layout: Layout, role: str) -> tuple[int | None, float | None]:
    """Return the bits and the white value in the layout. A NIR band defaults to the image's."""
    if role == "nir" and (layout.nir_bits or layout.nir_white or not layout.has_nir_band):
        return layout.nir_bits, layout.nir_white
    return layout.image_bits, layout.image_white


def _is_full_scale(header: ImageHeader, layout: Layout, role: str) -> bool:
    """Return whether `full_scale` leaves the values of a file unchanged."""
    if header.dtype == np.uint8 or header.is_stretched:
        return True
    bits, white = _stated_scale(layout, role)
    bits = bits or _BITS_OF_MAX_SAMPLE_VALUE.get(header.max_sample_value, 16)
    return header.dtype == np.uint16 and bits == 16 and not white


def _tagged_bits(values: Array, header: ImageHeader) -> int | None:
    """Return the bit depth that a TIFF's MaxSampleValue gives, if the values fit in it."""
    # Only a sensor's limit counts, since some programs write the image's peak into this tag.
    bits = _BITS_OF_MAX_SAMPLE_VALUE.get(header.max_sample_value)
    return bits if bits and not int(values.max()) >> bits else None


def _missing_as_zero(values: Array, header: ImageHeader) -> Array:
    """Return the values of a file, with 0 in place of its no-data values."""
    return values if header.dtype in PIXEL_TYPES else np.where(missing(values, header), 0, values)


def _scaled(values: Array, white: float, layout: Layout, role: str, file: object) -> Array:
    """Scale values to uint16 with `white` at 65535, or raise an error if many are out of range."""
    with np.errstate(over="ignore"):
        shares = np.divide(values, white, dtype=np.float32)
    if _is_frequent(shares < _MOST_NEGATIVE, shares):
        raise DataError(file, f"has values down to {values.min():g}, so it holds no brightness")
    if _is_frequent(shares > 1, shares):
        peak = float(values.max())
        cause = f"has values up to {peak:g}, but white is {white:g}. State it in {role}_white"
        raise LayoutError(file, cause, replace(layout, **{f"{role}_white": _usual_white(peak)}))
    return np.asarray(np.rint(shares.clip(0, 1) * np.float32(65535)), np.uint16)


def _is_frequent(where: Bools, values: Array) -> bool:
    """Return whether a mask covers more of the non-zero values than may be clipped."""
    return bool(np.count_nonzero(where) > _MAX_CLIPPED * np.count_nonzero(values))


def _usual_white(peak: float) -> float:
    """Suggest a common white value for files whose largest value is `peak`."""
    if peak < _DIMMEST_FLOAT:
        return peak
    return next((white for white in _USUAL_WHITES if peak <= white), peak)


def inspect_bands(store: Store, layout: Layout, pairing: Pairing) -> tuple[list[str], list[Unread]]:
    """Probe a few files, and check that their bands, scale and orientation are known.

    Returns:
        Notes for `a2d2 info`, and the files that have a band which is not read.

    Raises:
        LayoutError: The layout needs further settings. The suggestion has all of them at once.
    """
    errors: list[LayoutError] = []
    while True:
        try:
            found = _inspect_once(store, layout, pairing)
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


def _inspect_once(store: Store, layout: Layout, pairing: Pairing) -> tuple[list[str], list[Unread]]:
    """Run the checks of `inspect_bands`, and raise the first `LayoutError`."""
    paths = {"image": pairing.paths("image")}
    frames = list(pairing.frames.values())
    nir_files = [f["nir"] for f in frames if f.get("nir") not in (None, f["image"])]
    _check_names(store, layout, has_nir_files=bool(nir_files))
    unread = _check_band_counts(store, layout, paths["image"], has_nir_files=bool(nir_files))
    if nir := paths["image"] if layout.has_nir_band else nir_files:
        paths["nir"] = nir
    probes = {role: partial(_decode_deep_files, store, paths[role], layout, role) for role in paths}
    notes = [*_name_notes(_band_names(layout)), *_check_scale(store, layout, probes)]
    for frame in spread(frames):
        try:
            orientation.choose(store, frame, layout)
        except LayoutError:
            raise
        except DataError:
            continue
    return notes, unread


def _check_names(store: Store, layout: Layout, *, has_nir_files: bool) -> None:
    """Refuse band names that look like typing errors, since their bands would not be read."""
    names = _band_names(layout)
    present = {*names, *["nir"] * has_nir_files, *["grey"] * ("red" in names)}
    for place, name in enumerate(names):
        letters = "".join(filter(str.isalpha, name))
        close = difflib.get_close_matches(letters, _READ_BANDS, n=1, cutoff=0.66)
        meant = _BAND_ALIASES.get(letters) or next(iter(close), None)
        if name in _READ_BANDS and name in names[:place]:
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
    """Yield notes about the bands that are not read, and the colours that have no band."""
    if others := [name for name in names if name not in (*_READ_BANDS, "alpha")]:
        yield f"bands that are named, but not read: {', '.join(others)}"
    if names and "grey" not in names and (absent := [c for c in _RGB if c not in names]):
        yield f"another band stands in for {' and '.join(absent)} in the images, and so in EVI"


def _check_band_counts(
    store: Store, layout: Layout, paths: Sequence[str], *, has_nir_files: bool
) -> list[Unread]:
    """Compare some files of each format with the band names, and report unread fourth bands."""
    names, by_ending = _band_names(layout), defaultdict(list)
    for path in paths:
        by_ending[path.rpartition(".")[2]].append(path)
    unread, mismatch, mismatched_files = list[str](), None, 0.0
    for group in by_ending.values():
        probed, with_fourth = spread(group), []
        for file, header in probe(store, group, _with_header):
            if header.bands in ((len(names),) if names else (1, 3)):
                continue
            with suppress(DataError):
                values = images.decode_bands(file.read(), file)[0]
                if cause := _name_mismatch(values, names):
                    mismatch = mismatch or (f"{file.path} {cause}", values)
                    mismatched_files += len(group) / len(probed)
                elif not names and _band_count(values) == 4:
                    with_fourth.append(file.path)
        unread += group if len(with_fourth) == len(probed) else with_fourth
    fourth = "other" if has_nir_files else "nir"
    if mismatch and 2 * mismatched_files > len(
        paths
    ):  # a few such files fail only their own frames
        suggestion = replace(layout, bands=_likely_names(mismatch[1], names, fourth))
        raise LayoutError(store, f"{mismatch[0]}. Name each band in bands", suggestion)
    remedy = (
        f"Name the bands in {LAYOUT_FILE}, as in bands = {json.dumps([*_RGB, fourth])}. "
        'The name "alpha" leaves a band out.'
    )
    return Unread.of(store, unread, "with a fourth band (the first three are read as RGB)", remedy)


def _likely_names(values: Array, names: list[str], fourth: str) -> list[str]:
    """Extend `names`, or else grey or RGB, to all bands. The next band is alpha or `fourth`."""
    count = _band_count(values)
    if not 0 < len(names) < count:
        names = ["grey"] if count < 3 else _RGB
    if count == len(names) + 1 and _is_transparency(values[..., count - 1]):
        return [*names, "alpha"]
    names = names if fourth in names else [*names, fourth]
    return [*names, *(f"band {place + 1}" for place in range(len(names), count))][:count]


def _with_header(file: File) -> tuple[File, ImageHeader]:
    return file, images.read_header(file)


def _decode_deep_files(
    store: Store, paths: Sequence[str], layout: Layout, role: str, is_thorough: bool
) -> _DecodedFiles:
    """Decode some of the files that have more than 8 bits and do not declare their scale."""
    most = _MAX_PROBED_FILES if is_thorough else PROBED_FILES
    for file, header in probe(store, paths, _with_header, most):
        if header.dtype != np.uint8 and not header.is_stretched:
            with suppress(DataError):
                yield read_bands(file, layout, role, header)


def _check_scale(
    where: object, layout: Layout, probes: Mapping[str, Callable[[bool], _DecodedFiles]]
) -> list[str]:
    """Check that the scale of the image and NIR files is known.

    A 16-bit file does not say how many bits the sensor fills. If the two cameras have different
    scales, every vegetation index is wrong, so the layout must then state the scales.

    Args:
        where: The folder, for messages.
        layout: The settings that are stated already.
        probes: For `image`, and for `nir` if there is any, a function that decodes some of the
            files with more than 8 bits. It decodes more of them if it is called with True.

    Returns:
        Notes for `a2d2 info` about files that do not fill their range.

    Raises:
        LayoutError: The files do not determine their scale.
    """
    for is_thorough in (False, True):  # a few dark frames must not cause an error
        guesses = {
            role: _ScaleGuess()
            if any(_stated_scale(layout, role))
            else _guess_scale(probe(is_thorough))
            for role, probe in probes.items()
        }
        if not any(guess.unscaled_type for guess in guesses.values()) and _scales_agree(
            guesses, layout
        ):
            return [
                f"{_describe_bits(role, bits)}; {role}_bits = {bits} in {LAYOUT_FILE} brings them "
                "to full scale"
                for role, (_, bits, _) in guesses.items()
                if bits
            ]
    if unscaled := {role: guess for role, guess in guesses.items() if guess.unscaled_type}:
        _ask_for_white(where, layout, unscaled, guesses)
    dim = {role: guess.bits for role, guess in guesses.items() if guess.bits}
    keys = {f"{role}_bits": bits for role, bits in dim.items()}
    cause = (
        f"{', and '.join(map(_describe_bits, dim, dim.values()))}, which would make NDVI and EVI "
        f"wrong. State the sensor's bits in {' and '.join(keys)}, or 16 if the files are only dark"
    )
    if layout.has_nir_band and not any(_stated_scale(layout, "nir")):
        keys.setdefault("nir_bits", 16)  # otherwise NIR would take image_bits
    raise LayoutError(where, cause, replace(layout, **keys))


def _guess_scale(files: _DecodedFiles) -> _ScaleGuess:
    """Estimate the scale of one camera from the values of some of its files."""
    peak, bits_in_header, is_widened = 0.0, None, True
    other_type, other_peak, is_above_1 = None, 0.0, False
    for values, header in files:
        if header.dtype != np.uint16:
            values, other_type = _missing_as_zero(values, header), header.dtype
            other_peak = max(other_peak, float(values.max()))
            is_above_1 |= _is_frequent(values > 1, values)
        elif not _tagged_bits(values, header):
            if (peak := max(peak, float(values.max()))) >= 1 << 15:
                break
            bits_in_header = header.significant_bits
            is_widened = is_widened and not (values % 257).any()  # as 8 bits become 16
    if is_above_1 or 0 < other_peak < _DIMMEST_FLOAT:
        return _ScaleGuess(other_peak, unscaled_type=other_type)
    # A PNG with sBIT should fill its range, and does if it has values beyond these bits.
    depths = (bits_in_header,) if bits_in_header in range(8, 16) else _SENSOR_BITS
    bits = next((bits for bits in depths if bits and peak < 1 << bits), None)
    return _ScaleGuess(peak or None, None if is_widened else bits)


def _scales_agree(guesses: Mapping[str, _ScaleGuess], layout: Layout) -> bool:
    """Return whether the image files and the NIR files seem to have the same scale."""
    image, nir = guesses["image"], guesses.get("nir")
    if nir is None or image.bits == nir.bits:
        return True
    if not (image.peak and nir.peak):
        return False
    if any(bits and peak and peak >= _SATURATED * (1 << bits) for peak, bits, _ in (image, nir)):
        return False
    # The bands of one file mostly share a scale, and plants are far brighter in NIR.
    return 1 / 2 <= nir.peak / image.peak <= (8 if layout.has_nir_band else 2)


def _describe_bits(role: str, bits: int) -> str:
    return f"the {role} files have 16 bits, but their values fit in {bits}"


def _ask_for_white(
    where: object,
    layout: Layout,
    unscaled: Mapping[str, _ScaleGuess],
    guesses: Mapping[str, _ScaleGuess],
) -> NoReturn:
    """Raise the `LayoutError` that asks which stored value is white."""
    peak = max(guess.peak or 0 for guess in unscaled.values())
    types = " and ".join(sorted({str(guess.unscaled_type) for guess in unscaled.values()}))
    keys = [f"{role}_white" for role in (guesses if layout.has_nir_band else unscaled)]
    cause = (
        f"the {' and '.join(unscaled)} files hold {types} values up to {peak:g}, and do not say "
        f"which value is white. State it in {' and '.join(keys)}"
    )
    raise LayoutError(where, cause, replace(layout, **dict.fromkeys(keys, _usual_white(peak))))
