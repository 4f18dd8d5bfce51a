"""Takes the millions of [time, value] pairs out of a drive's bus file as it streams by.

What is left is a small JSON document, in which `{"run": n}` stands for many pairs.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
import numpy as np

from devkit.arrays import Floats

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
        if first and (run := _parse(memoryview(piece)[first.start() : end])) is not None:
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


def _parse(text: memoryview) -> Floats | None:
    """`text` is pairs, each followed by its comma."""
    try:
        pairs = _decode_pairs(b"".join([b"[", text, b"[0,0]]"]))[:-1]
    except msgspec.DecodeError:
        return None
    # MessagePack gives every pair the same width, which is the fastest way into an array.
    packed = msgspec.msgpack.encode(pairs)
    table = np.frombuffer(packed, _PACKED_PAIR, -1, len(packed) % _PACKED_PAIR.itemsize)
    return np.stack([table["time"], table["value"]], axis=1, dtype=np.float64)
