"""Encoding of point clouds as binary PLY files."""

from collections.abc import Iterable

import numpy as np

from devkit.arrays import Array, UInt8s

_TYPES = {"<f4": "float", "|u1": "uchar", "<u2": "ushort"}


def encode_ply(xyz: Array, colors: UInt8s, comments: Iterable[str] = (), **columns: Array) -> bytes:
    """Encode (N, 3) points, their (N, 3) RGB colours and further (N,) columns as a PLY file."""
    fields = {
        **dict(zip("xyz", xyz.astype("<f4").T, strict=True)),
        **dict(zip(("red", "green", "blue"), colors.T, strict=True)),
        **columns,
    }
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {' '.join(comment.split())}" for comment in comments),
        f"element vertex {len(xyz)}",
        *(f"property {_TYPES[values.dtype.str]} {name}" for name, values in fields.items()),
        "end_header\n",
    ]
    layout = [(name, values.dtype) for name, values in fields.items()]
    vertices = np.rec.fromarrays(list(fields.values()), dtype=layout)
    return "\n".join(header).encode("ascii", "backslashreplace") + vertices.tobytes()
