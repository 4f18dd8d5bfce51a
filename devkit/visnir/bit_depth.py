"""Stored values brought to full scale, and the question of which value is white."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from devkit import images
from devkit.arrays import Array, Bools
from devkit.errors import DataError
from devkit.images import Header
from devkit.visnir.layout import NAME, Layout, LayoutError

PIXEL_TYPES = (np.uint8, np.uint16)
"""The types that samples give. Files of other types are converted to uint16."""

Pictures = Iterable[tuple[Array, Header]]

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


def is_full_scale(header: Header, layout: Layout, role: str) -> bool:
    """Whether `full_scale` leaves the values of this file as they are."""
    if header.dtype == np.uint8 or header.is_stretched:
        return True
    bits, white = statement(layout, role)
    bits = bits or _BITS_OF_MAX_SAMPLE_VALUE.get(header.max_sample_value, 16)
    return header.dtype == np.uint16 and bits == 16 and not white


def full_scale(values: Array, header: Header, layout: Layout, role: str, file: object) -> Array:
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


def missing(values: Array, header: Header) -> Bools:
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


def _tagged_bits(values: Array, header: Header) -> int | None:
    """MaxSampleValue counts only as a sensor's limit, since some programs put the peak there."""
    bits = _BITS_OF_MAX_SAMPLE_VALUE.get(header.max_sample_value)
    return bits if bits and not int(values.max()) >> bits else None


def _measured(values: Array, header: Header) -> Array:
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
