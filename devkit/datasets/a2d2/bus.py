"""The reader of A2D2's bus files.

A drive's file lists `[time, value]` pairs for each signal. A labelled scene's file lists its
frames, each with a short window of every signal.

A drive has millions of pairs, so `lift_pairs` turns them into arrays while it reads the file in
chunks. Decoding the whole file with one library call, even msgspec's, is clearly slower and needs
several times the memory. benchmarks/plumbing.py compares the two.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO, TypeVar

import msgspec
import numpy as np

from devkit.arrays import Floats
from devkit.drive.bus import RawBus, RawSignal
from devkit.errors import MAX_BUS_BYTES, reading
from devkit.formats.text import parse_json
from devkit.storage import File, cache

T = TypeVar("T")
_CACHE_LAYOUT = 1
_FIRST_BRACKET = re.compile(rb"[\s\0\xbb\xbf\xef\xfe\xff]*([\[{])")  # It skips byte order marks.
_FRAME_NAME = re.compile(r"([0-9]{8})([0-9]{6})_[a-z0-9]+_(front|side|rear)([a-z]+)_([0-9]{9})\.")
_CHUNK_BYTES = 1 << 18
_MIN_BLOCK_BYTES = 1024
_PAIR_START = re.compile(rb"\[\s*[0-9]")
_PACKED_PAIR = np.dtype([("", "V2"), ("time", ">f8"), ("", "V1"), ("value", ">f8")])


class _Pair(msgspec.Struct, array_like=True, gc=False, forbid_unknown_fields=True):
    """One `[time, value]` pair of a drive's signal."""

    time: float
    value: float


class _PairBlock(msgspec.Struct):
    """The placeholder for a block of pairs that `lift_pairs` took out of the document."""

    block: int


class _DriveSignal(msgspec.Struct):
    """One signal in a drive's bus file."""

    values: list[tuple[float, float | None] | _PairBlock]
    unit: str | None = None


class _SignalWindow(msgspec.Struct, gc=False):
    """The values of one signal around the time of a labelled frame."""

    timestamps: list[float]
    values: list[float | None]
    unit: str | None = None


class _BusFrame(msgspec.Struct):
    """One frame in a labelled scene's bus file."""

    frame_name: str
    timestamp: int
    flexray: dict[str, _SignalWindow | None] = {}


class _BusColumns(msgspec.Struct):
    """The times, values and unit of each signal, which decode from the cache without a copy."""

    signals: dict[str, tuple[memoryview, memoryview, str | None]]
    frame_times_us: dict[str, int] = {}


_decode_pairs = msgspec.json.Decoder(list[_Pair]).decode


def read_bus(file: File) -> RawBus:
    """Read a bus file through the disk cache. The signals keep the file's order and units."""
    file.check_size(MAX_BUS_BYTES)
    path = cache.cache_path("bus", str(file), *file.state(), _CACHE_LAYOUT)
    if cached := cache.load(path):
        columns = msgspec.msgpack.decode(cached, type=_BusColumns)
    else:
        with reading(file, "a bus file"), file.store.open(file.path) as stream:
            columns = parse_bus(stream)
            if not any(times for times, _, _ in columns.signals.values()):
                raise ValueError("it holds no values")
        cache.store(path, msgspec.msgpack.encode(columns))
    signals = {
        name: RawSignal(np.frombuffer(times, "<i8"), np.frombuffer(values, "<f8"), unit)
        for name, (times, values, unit) in columns.signals.items()
    }
    return RawBus(signals, columns.frame_times_us)


def parse_bus(stream: BinaryIO) -> _BusColumns:
    """Parse the bus file of a drive or of a labelled scene, without using the cache."""
    if not (bracket := _FIRST_BRACKET.match(stream.read(4096))):
        raise ValueError("it does not start with a JSON object or array")
    stream.seek(0)
    if bracket[1] == b"[":
        return _join_windows(_decode(stream.read(), list[_BusFrame]))
    rest, blocks = lift_pairs(stream)
    signals = {}
    for name, signal in _decode(rest, dict[str, _DriveSignal]).items():
        parts = [
            blocks[p.block] if isinstance(p, _PairBlock) else np.array([p], float)
            for p in signal.values
        ]
        signals[name] = (*_to_columns(name, parts), signal.unit)
    return _BusColumns(signals)


def _join_windows(frames: list[_BusFrame]) -> _BusColumns:
    """Join each signal's windows over all frames, and collect the times of the frames."""
    parts: dict[str, list[Floats]] = defaultdict(list)
    units: dict[str, str | None] = {}
    for frame in frames:
        for name, window in frame.flexray.items():
            if window is None or not (window.timestamps or window.values):
                continue
            if len(window.timestamps) != len(window.values):
                raise ValueError(f"{name} of {frame.frame_name} must have one value for each time")
            if units.setdefault(name, window.unit) != window.unit:
                raise ValueError(f"{name} changes its unit at {frame.frame_name}")
            parts[name].append(np.array([window.timestamps, window.values], float).T)
    signals = {name: (*_to_columns(name, parts[name]), unit) for name, unit in units.items()}
    times = {key: frame.timestamp for frame in frames if (key := _frame_key(frame.frame_name))}
    return _BusColumns(signals, times)


def _to_columns(name: str, parts: Iterable[Floats]) -> tuple[memoryview, memoryview]:
    """Join (N, 2) arrays of pairs into read-only buffers of int64 times and float64 values."""
    times, values = np.concatenate([np.empty((0, 2)), *parts]).T
    if not 0 <= times.min(initial=0) <= times.max(initial=0) < 2**53:
        raise ValueError(f"{name} has times that are not microseconds since 1970")
    return times.astype("<i8").data.toreadonly(), values.astype("<f8").data.toreadonly()


def _frame_key(frame_name: str) -> str | None:
    """Return the key of the frame with this file name, or None if the name is not A2D2's."""
    match = _FRAME_NAME.search(frame_name.lower())
    return f"{match[1]}_{match[2]}/{match[3]}_{match[4]}/{int(match[5])}" if match else None


def _decode(content: bytes, kind: type[T]) -> T:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(content, type=kind)
    return parse_json(content, kind)  # This is slower, but it accepts NaN and other encodings.


def lift_pairs(stream: BinaryIO) -> tuple[bytes, list[Floats]]:
    """Take the long lists of `[time, value]` pairs out of a drive's bus file.

    Returns:
        A small JSON document, in which `{"block": n}` stands for block n, and the (N, 2) blocks.
        Unusual pairs, such as those with null or NaN, stay in the document.
    """
    rest: list[bytes] = []
    blocks: list[Floats] = []
    for piece in _split_at_quotes(stream):
        first = _PAIR_START.search(piece) if len(piece) > _MIN_BLOCK_BYTES else None
        end = piece.rfind(b"[")  # The last pair may be cut off.
        if first and (block := _parse_pairs(memoryview(piece)[first.start() : end])) is not None:
            rest += piece[: first.start()], b'{"block":%d},' % len(blocks), piece[end:]
            blocks.append(block)
        else:
            rest.append(piece)
    return b"".join(rest), blocks


def _split_at_quotes(stream: BinaryIO) -> Iterator[bytes]:
    """Yield the stream in pieces that end at a quotation mark or at the end of a chunk."""
    while chunk := stream.read(_CHUNK_BYTES):
        start = 0
        while end := chunk.find(b'"', start) + 1:
            yield chunk[start:end]
            start = end
        yield chunk[start:]


def _parse_pairs(text: memoryview) -> Floats | None:
    """Parse pairs that are each followed by a comma. Return None for any other text."""
    try:
        pairs = _decode_pairs(b"".join([b"[", text, b"[0,0]]"]))[:-1]
    except msgspec.DecodeError:
        return None
    # In MessagePack every pair has the same width, so NumPy reads them all without a loop.
    packed = msgspec.msgpack.encode(pairs)
    table = np.frombuffer(packed, _PACKED_PAIR, -1, len(packed) % _PACKED_PAIR.itemsize)
    return np.stack([table["time"], table["value"]], axis=1, dtype=np.float64)
