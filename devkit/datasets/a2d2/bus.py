"""The bus files: by signal in drives, and by frame in labelled scenes.

Takes the millions of [time, value] pairs out of a drive's bus file as it streams by.

What is left is a small JSON document, in which `{"run": n}` stands for many pairs.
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
_OPENING = re.compile(rb"[\s\0\xbb\xbf\xef\xfe\xff]*([\[{])")  # in any Unicode form
_FRAME_NAME = re.compile(r"([0-9]{8})([0-9]{6})_[a-z0-9]+_(front|side|rear)([a-z]+)_([0-9]{9})\.")


class _PairBlock(msgspec.Struct):
    run: int


class _DriveSignal(msgspec.Struct):
    values: list[tuple[float, float | None] | _PairBlock]
    unit: str | None = None


class _SignalWindow(msgspec.Struct, gc=False):
    timestamps: list[float]
    values: list[float | None]
    unit: str | None = None


class _BusFrame(msgspec.Struct):
    frame_name: str
    timestamp: int
    flexray: dict[str, _SignalWindow | None] = {}


class _Columns(msgspec.Struct):
    """The cache's layout. Decoding it copies nothing."""

    signals: dict[str, tuple[memoryview, memoryview, str | None]]
    frame_times_us: dict[str, int] = {}


def read_bus(file: File) -> RawBus:
    """Signals as the file has them: in its order, with its units, and with read-only arrays."""
    file.check_size(MAX_BUS_BYTES)
    path = cache.cache_path("bus", str(file), *file.state(), _CACHE_LAYOUT)
    if cached := cache.load(path):
        return _as_bus(msgspec.msgpack.decode(cached, type=_Columns))
    with reading(file, "a bus file"), file.store.open(file.path) as stream:
        columns = _parse(stream)
        if not any(times for times, _, _ in columns.signals.values()):
            raise ValueError("it holds no values")
    cache.store(path, msgspec.msgpack.encode(columns))
    return _as_bus(columns)


def _as_bus(columns: _Columns) -> RawBus:
    signals = {
        name: RawSignal(np.frombuffer(times, "<i8"), np.frombuffer(values, "<f8"), unit)
        for name, (times, values, unit) in columns.signals.items()
    }
    return RawBus(signals, columns.frame_times_us)


def _parse(stream: BinaryIO) -> _Columns:
    if not (opening := _OPENING.match(stream.read(4096))):
        raise ValueError("it does not start with a JSON object or array")
    stream.seek(0)
    if opening[1] == b"[":
        return _by_frame(_decode(stream.read(), list[_BusFrame]))
    rest, runs = lift_pairs(stream)
    signals = {}
    for name, signal in _decode(rest, dict[str, _DriveSignal]).items():
        parts = [
            runs[p.run] if isinstance(p, _PairBlock) else np.array([p], float)
            for p in signal.values
        ]
        signals[name] = (*_columns(name, parts), signal.unit)
    return _Columns(signals)


def _by_frame(frames: list[_BusFrame]) -> _Columns:
    parts: dict[str, list[Floats]] = defaultdict(list)
    units: dict[str, str | None] = {}
    for frame in frames:
        for name, window in frame.flexray.items():
            if window is None or not (window.timestamps or window.values):
                continue
            if len(window.timestamps) != len(window.values):
                raise ValueError(f"{name} of {frame.frame_name} has not one value for each time")
            if units.setdefault(name, window.unit) != window.unit:
                raise ValueError(f"{name} changes its unit at {frame.frame_name}")
            parts[name].append(np.array([window.timestamps, window.values], float).T)
    signals = {name: (*_columns(name, parts[name]), unit) for name, unit in units.items()}
    return _Columns(signals, {key: f.timestamp for f in frames if (key := _key(f.frame_name))})


def _columns(name: str, parts: Iterable[Floats]) -> tuple[memoryview, memoryview]:
    times, values = np.concatenate([np.empty((0, 2)), *parts]).T
    if not 0 <= times.min(initial=0) <= times.max(initial=0) < 2**53:
        raise ValueError(f"{name} has times that are no microseconds since 1970")
    return times.astype("<i8").data.toreadonly(), values.astype("<f8").data.toreadonly()


def _key(frame_name: str) -> str | None:
    match = _FRAME_NAME.search(frame_name.lower())
    return f"{match[1]}_{match[2]}/{match[3]}_{match[4]}/{int(match[5])}" if match else None


def _decode(content: bytes, kind: type[T]) -> T:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(content, type=kind)
    return parse_json(content, kind)  # slower, but it takes NaN and whatever an editor saved


_CHUNK_BYTES = 1 << 18
_SHORTEST_RUN_BYTES = 1024
_PAIR_START = re.compile(rb"\[\s*[0-9]")
_PACKED_PAIR = np.dtype([("", "V2"), ("time", ">f8"), ("", "V1"), ("value", ">f8")])


class _Pair(msgspec.Struct, array_like=True, gc=False, forbid_unknown_fields=True):
    time: float
    value: float


_decode_pairs = msgspec.json.Decoder(list[_Pair]).decode


def lift_pairs(stream: BinaryIO) -> tuple[bytes, list[Floats]]:
    """The rest of the document, and its (N, 2) runs. Whatever is unusual stays in the document."""
    rest: list[bytes] = []
    runs: list[Floats] = []
    for piece in _between_quotes(stream):
        first = _PAIR_START.search(piece) if len(piece) > _SHORTEST_RUN_BYTES else None
        end = piece.rfind(b"[")  # the last pair may be cut off
        if first and (run := _parse_pairs(memoryview(piece)[first.start() : end])) is not None:
            rest += piece[: first.start()], b'{"run":%d},' % len(runs), piece[end:]
            runs.append(run)
        else:
            rest.append(piece)
    return b"".join(rest), runs


def _between_quotes(stream: BinaryIO) -> Iterator[bytes]:
    while chunk := stream.read(_CHUNK_BYTES):
        start = 0
        while end := chunk.find(b'"', start) + 1:
            yield chunk[start:end]
            start = end
        yield chunk[start:]


def _parse_pairs(text: memoryview) -> Floats | None:
    """`text` is pairs, each followed by its comma."""
    try:
        pairs = _decode_pairs(b"".join([b"[", text, b"[0,0]]"]))[:-1]
    except msgspec.DecodeError:
        return None
    # MessagePack gives every pair the same width, which is the fastest way into an array.
    packed = msgspec.msgpack.encode(pairs)
    table = np.frombuffer(packed, _PACKED_PAIR, -1, len(packed) % _PACKED_PAIR.itemsize)
    return np.stack([table["time"], table["value"]], axis=1, dtype=np.float64)
