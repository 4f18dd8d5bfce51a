"""Many rotations at once: (N, 3, 3) matrices, and (N, 4) quaternions in the order x, y, z, w."""

import numpy as np

from devkit.arrays import Floats


def to_quaternions(rotations: Floats) -> Floats:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations.transpose(1, 2, 0)
    # Each row is a multiple of the quaternion. The one with the largest diagonal is the most exact.
    rows = np.array(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    )
    return _unit(rows[rows.diagonal().argmax(axis=1), :, np.arange(len(rotations))])


def to_rotations(quaternions: Floats) -> Floats:
    x, y, z, w = _unit(quaternions).T
    halves = [
        [0.5 - y * y - z * z, x * y - z * w, x * z + y * w],
        [x * y + z * w, 0.5 - x * x - z * z, y * z - x * w],
        [x * z - y * w, y * z + x * w, 0.5 - x * x - y * y],
    ]
    return np.asarray(2 * np.array(halves).transpose(2, 0, 1))


def slerp(first: Floats, second: Floats, share: Floats) -> Floats:
    """Rotations that turn evenly, the short way round, from `first` at 0 to `second` at 1."""
    start, end = to_quaternions(first), to_quaternions(second)
    cosine = (start * end).sum(axis=1, keepdims=True)
    half_turns, part = np.arccos(np.abs(cosine).clip(max=1)) / np.pi, share[:, None]
    from_start, from_end = (p * np.sinc(p * half_turns) for p in (1 - part, part))
    return to_rotations(from_start * start + np.copysign(1, cosine) * from_end * end)


def rigid(rotations: Floats, translations: Floats) -> Floats:
    """(N, 4, 4) from (N, 3, 3) and (N, 3)."""
    matrices = np.zeros((len(rotations), 4, 4))
    matrices[:, :3, :3], matrices[:, :3, 3], matrices[:, 3, 3] = rotations, translations, 1
    return matrices


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
