"""The vehicle's pose over time.

Trajectories as text, in the formats of the TUM and KITTI benchmarks.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO, TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Bools, Floats, Ints, frozen
from devkit.drive.times import NEVER, as_time, as_times, nearest
from devkit.errors import MAX_TRAJECTORY_BYTES, MissingError, RequestError, reading
from devkit.geometry.transform import Transform, rigid, slerp, to_quaternions, to_rotations
from devkit.storage.folder import file_at
from devkit.writing import write_file


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """The vehicle's poses over time."""

    timestamps_us: Ints
    """(N,) strictly ascending."""
    matrices: Floats
    """(N, 4, 4) `world_from_vehicle`."""
    method: str = "given"
    """How the poses were found, in words."""
    estimated: bool = True
    """A2D2 ships no poses, so only a simulation's are not."""
    max_gap_us: int | None = None
    """Between poses that are further apart, the motion is unknown."""

    def __post_init__(self) -> None:
        times, matrices = frozen(as_times(self.timestamps_us), np.int64), frozen(self.matrices)
        if times.ndim != 1 or not len(times) or matrices.shape != (len(times), 4, 4):
            shapes = f"{times.shape} and {matrices.shape}"
            raise RequestError(f"A trajectory needs N times and (N, 4, 4) matrices, not {shapes}.")
        if (np.diff(times, prepend=NEVER) <= 0).any():
            raise RequestError("A trajectory's times must ascend, without repeats.")
        if not (np.isfinite(matrices).all() and _are_rotations(matrices[:, :3, :3])):
            raise RequestError("A trajectory's matrices must be finite rotations and translations.")
        object.__setattr__(self, "timestamps_us", times)
        object.__setattr__(self, "matrices", matrices)

    @classmethod
    def read_tum(cls, path: str | Path) -> Self:
        """Lines of `seconds x y z qx qy qz qw`, with the seconds on the cameras' clock."""
        return cls(*read_tum(path), method=f"read from {Path(path).name}")

    def __len__(self) -> int:
        return len(self.timestamps_us)

    def __repr__(self) -> str:
        return f"<Trajectory of {len(self):,} {'estimated ' * self.estimated}poses: {self.method}>"

    @property
    def positions(self) -> Floats:
        """(N, 3) the vehicle's origin in the world."""
        return self.matrices[:, :3, 3]

    def covers(self, t_us: ArrayLike) -> Bools:
        """Which times have a pose."""
        times = as_times(t_us)
        first, last = self._stretch(times)
        return (self.timestamps_us[first] <= times) & (times <= self.timestamps_us[last])

    def at(self, t_us: int) -> Transform:
        """`world_from_vehicle`, moving straight and turning evenly from one pose to the next."""
        return Transform(self.matrices_at(as_time(t_us)), "world", "vehicle")

    def matrices_at(self, t_us: ArrayLike) -> Floats:
        """(..., 4, 4) for an array of times, all of which the trajectory must cover."""
        times = as_times(t_us)
        for time in times[~self.covers(times)][:1]:
            first, last = self.timestamps_us[[0, -1]]
            where = "in a gap of" if first < time < last else "outside"
            raise MissingError(
                f"There is no pose at {time} us, which is {where} the trajectory ({first} to "
                f"{last} us). poses.covers(times) tells which times have one."
            )
        flat = times.ravel()
        return self._interpolated(flat, *self._stretch(flat)).reshape(*times.shape, 4, 4)

    def relative(self, times: Ints, *, to: int, reach_us: int = 0) -> Floats:
        """(N, 4, 4) into the vehicle frame at `to` from that at each time; NaN across a gap.

        The motion is continued for `reach_us` beyond the first and the last pose around `to`.
        """
        wanted, (first, last) = np.append(times, to), self._stretch(np.array(to))
        start, end = self.timestamps_us[[first, last]]
        reach_us = min(reach_us, 4 * (end - start))  # a short look says little about the speed
        known = (start - reach_us <= wanted) & (wanted <= end + reach_us)
        poses = self._interpolated(np.where(known, wanted, start), first, last)
        steps = np.linalg.inv(poses[-1]) @ poses[:-1]
        return np.where((known[:-1] & known[-1])[:, None, None], steps, np.nan)

    def write_tum(self, path: str | Path) -> None:
        write(path, tum_text(self.timestamps_us, self.matrices))

    def write_kitti(self, path: str | Path) -> None:
        """The top three rows of each matrix on a line. The format has no times."""
        write(path, kitti_text(self.matrices))

    @cached_property
    def _edges(self) -> Ints:
        """The first pose of each stretch without a gap, and then the number of poses."""
        gaps = np.diff(self.timestamps_us) > (self.max_gap_us or np.inf)
        return np.array([0, *np.flatnonzero(gaps) + 1, len(self)])

    def _stretch(self, times: Ints) -> tuple[Ints, Ints]:
        """The first and last pose of the stretch that is nearest to each time."""
        number = self._edges.searchsorted(nearest(self.timestamps_us, times), "right")
        return self._edges[number - 1], self._edges[number] - 1

    def _interpolated(self, times: Ints, first: Ints, last: Ints) -> Floats:
        after = self.timestamps_us.searchsorted(times).clip(first + 1, None).clip(None, last)
        before = np.maximum(after - 1, first)
        start, end = self.timestamps_us[before], self.timestamps_us[after]
        share = (times - start) / np.maximum(end - start, 1)
        one, other = self.matrices[before, :3], self.matrices[after, :3]
        positions = one[..., 3] + share[:, None] * (other[..., 3] - one[..., 3])
        return rigid(slerp(one[..., :3], other[..., :3], share), positions)


def _are_rotations(matrices: Floats) -> bool:
    x, y, z = matrices.transpose(1, 0, 2)
    products = (x * x).sum(axis=1) - 1, (y * y).sum(axis=1) - 1, (x * y).sum(axis=1)
    errors = *products, np.cross(x, y) - z
    return all(np.abs(error).max() < 1e-3 for error in errors)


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
