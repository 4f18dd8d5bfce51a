"""Trajectories as text, in the formats of the TUM and KITTI benchmarks."""

import json
import math
from io import BytesIO, TextIOWrapper
from itertools import chain
from pathlib import Path

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.drive.rotations import rigid, to_quaternions, to_rotations
from devkit.errors import reading
from devkit.limits import MAX_TRAJECTORY_BYTES
from devkit.storage.folder import file_at
from devkit.writing import write_file

_TUM_COLUMNS = "timestamp tx ty tz qx qy qz qw"


def read_tum(path: str | Path) -> tuple[Ints, Floats]:
    """Times and matrices. Lines may be in any order, and a line may be repeated."""
    with reading(file := file_at(path), "a TUM trajectory"):
        content = file.read(MAX_TRAJECTORY_BYTES)
        lines = TextIOWrapper(BytesIO(content), json.detect_encoding(content), "replace")
        rows = (row for number, line in enumerate(lines, 1) if (row := _tum_row(number, line)))
        table = np.unique(np.fromiter(chain.from_iterable(rows), float).reshape(-1, 8), axis=0)
        if not len(table):
            raise ValueError("it has no poses")
        times = np.round(table[:, 0] * 1e6).astype(np.int64)
        for time in table[1:, 0][np.diff(times) == 0][:1]:
            raise ValueError(f"it has two different poses for the time {time:.6f}")
    return times, rigid(to_rotations(table[:, 4:]), table[:, 1:4])


def tum_text(times: Ints, matrices: Floats) -> str:
    poses = np.hstack([matrices[:, :3, 3], to_quaternions(matrices[:, :3, :3])])
    pairs = zip(times.tolist(), poses.tolist(), strict=True)
    return "".join(f"{time / 1e6:.6f} {_line(pose)}" for time, pose in pairs)


def kitti_text(matrices: Floats) -> str:
    return "".join(map(_line, matrices[:, :3].reshape(-1, 12).tolist()))


def write(path: str | Path, text: str) -> None:
    write_file(Path(path).expanduser(), text.encode())


def _line(numbers: list[float]) -> str:
    return " ".join(f"{number:.9f}" for number in numbers) + "\n"


def _tum_row(number: int, line: str) -> list[float]:
    words = line.partition("#")[0].replace(",", " ").split(maxsplit=8)
    if not words or words == _TUM_COLUMNS.split():
        return []
    try:
        row = [float(word) for word in words]
    except ValueError:
        row = []
    if len(row) != 8 or not all(map(math.isfinite, row)):
        start = line[:80].rstrip()
        raise ValueError(f"line {number} is not the 8 numbers `{_TUM_COLUMNS}`: {start!r}")
    if not 0 <= row[0] < 1e10:
        raise ValueError(f"line {number} has the time {words[0]}, but times are in seconds")
    if abs(math.hypot(*row[4:]) - 1) > 0.02:
        raise ValueError(f"line {number} has a quaternion whose length is not 1")
    return row
