"""The vehicle's poses over time, and the text formats of the TUM and KITTI benchmarks."""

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

_TUM_COLUMNS = "timestamp tx ty tz qx qy qz qw"


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """The vehicle's poses over time, in six degrees of freedom.

    The constructor raises `RequestError` if the times do not ascend, or a matrix is not rigid.
    """

    timestamps_us: Ints
    """(N,) the times in microseconds on the cameras' clock, in strictly ascending order."""
    matrices: Floats
    """(N, 4, 4) the poses `world_from_vehicle`, in metres."""
    method: str = "given"
    """How the poses were found, in words."""
    estimated: bool = True
    """Whether the poses are estimates. A2D2 has no ground truth, so only simulated ones are not."""
    max_gap_us: int | None = None
    """The longest interval between poses that is interpolated, or None for no limit."""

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
        """Read a trajectory in the TUM format.

        Args:
            path: A text file with lines of `seconds x y z qx qy qz qw`, in any order. The seconds
                are on the cameras' clock, and the poses are `world_from_vehicle` in metres.

        Returns:
            The trajectory, sorted by time.

        Raises:
            DataError: The file is unreadable or invalid.
        """
        with reading(file := file_at(path), "a TUM trajectory"):
            times, matrices = _parse_tum(file.read(MAX_TRAJECTORY_BYTES))
        return cls(times, matrices, method=f"read from {Path(path).name}")

    def __len__(self) -> int:
        return len(self.timestamps_us)

    def __repr__(self) -> str:
        return f"<Trajectory of {len(self):,} {'estimated ' * self.estimated}poses: {self.method}>"

    @property
    def positions(self) -> Floats:
        """(N, 3) the positions of the vehicle's origin in the world, in metres."""
        return self.matrices[:, :3, 3]

    def covers(self, t_us: ArrayLike) -> Bools:
        """Find out which times have a pose.

        Args:
            t_us: One time or an array of times, in microseconds.

        Returns:
            A mask of the same shape, which is False outside the trajectory and in its gaps.
        """
        times = as_times(t_us)
        first, last = self._stretch(times)
        return (self.timestamps_us[first] <= times) & (times <= self.timestamps_us[last])

    def at(self, t_us: int) -> Transform:
        """Interpolate the pose at one time: linearly in position, and by slerp in rotation.

        Args:
            t_us: The time in microseconds.

        Returns:
            The transform `world_from_vehicle`.

        Raises:
            MissingError: The trajectory does not cover the time.
        """
        return Transform(self.matrices_at(as_time(t_us)), "world", "vehicle")

    def matrices_at(self, t_us: ArrayLike) -> Floats:
        """Interpolate the poses at many times, as `at` does for one.

        Args:
            t_us: An array of times, in microseconds.

        Returns:
            (..., 4, 4) matrices `world_from_vehicle`, one for each time.

        Raises:
            MissingError: The trajectory does not cover one of the times.
        """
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

    def relative(self, times: Ints, *, to: int | Ints, reach_us: int = 0) -> Floats:
        """Compute the vehicle's motion from several times to a reference time.

        Args:
            times: An array of times in microseconds.
            to: The reference time in microseconds, or an array that broadcasts to `times`.
            reach_us: How far the motion may be extrapolated beyond the poses around `to`.

        Returns:
            (..., 4, 4) transforms from the vehicle frame at each time into the vehicle frame at
            `to`. They are NaN across a gap and beyond the reach.
        """
        first, last = self._stretch(np.asarray(to))
        start, end = self.timestamps_us[first], self.timestamps_us[last]
        reach = np.minimum(reach_us, 4 * (end - start))  # a short stretch gives a poor velocity

        def poses_at(wanted: Ints) -> tuple[Floats, Bools]:
            known = np.asarray((start - reach <= wanted) & (wanted <= end + reach))
            arguments = np.broadcast_arrays(np.where(known, wanted, start), first, last)
            return self._interpolated(*map(np.ravel, arguments)).reshape(*known.shape, 4, 4), known

        (poses, known), (reference, has_reference) = poses_at(times), poses_at(np.asarray(to))
        steps = np.linalg.inv(reference) @ poses
        return np.where((known & has_reference)[..., None, None], steps, np.nan)

    def write_tum(self, path: str | Path) -> None:
        """Write the poses in the TUM format, which `read_tum` describes.

        Args:
            path: The file to write.
        """
        write_file(Path(path).expanduser(), encode_tum(self))

    def write_kitti(self, path: str | Path) -> None:
        """Write the top three rows of each matrix on one line. The KITTI format has no times.

        Args:
            path: The file to write.
        """
        write_file(Path(path).expanduser(), encode_kitti(self))

    @cached_property
    def _edges(self) -> Ints:
        """The index of the first pose of each stretch without a gap, followed by the length."""
        gaps = np.diff(self.timestamps_us) > (self.max_gap_us or np.inf)
        return np.array([0, *np.flatnonzero(gaps) + 1, len(self)])

    def _stretch(self, times: Ints) -> tuple[Ints, Ints]:
        """Return the indices of the first and last pose of the stretch nearest to each time."""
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


def encode_tum(poses: Trajectory) -> bytes:
    """Encode a trajectory as the content of a TUM file."""
    table = np.hstack([poses.positions, to_quaternions(poses.matrices[:, :3, :3])])
    pairs = zip(poses.timestamps_us.tolist(), table.tolist(), strict=True)
    return "".join(f"{time / 1e6:.6f} {_line(pose)}" for time, pose in pairs).encode()


def encode_kitti(poses: Trajectory) -> bytes:
    """Encode a trajectory as the content of a KITTI pose file."""
    return "".join(map(_line, poses.matrices[:, :3].reshape(-1, 12).tolist())).encode()


def _line(numbers: list[float]) -> str:
    return " ".join(f"{number:.9f}" for number in numbers) + "\n"


def _parse_tum(content: bytes) -> tuple[Ints, Floats]:
    """Parse the times and matrices of a TUM file, whose lines may be unsorted or repeated."""
    lines = TextIOWrapper(BytesIO(content), json.detect_encoding(content), "replace")
    rows = (row for number, line in enumerate(lines, 1) if (row := _tum_row(number, line)))
    table = np.unique(np.fromiter(chain.from_iterable(rows), float).reshape(-1, 8), axis=0)
    if not len(table):
        raise ValueError("it has no poses")
    times = np.round(table[:, 0] * 1e6).astype(np.int64)
    for time in table[1:, 0][np.diff(times) == 0][:1]:
        raise ValueError(f"it has two different poses for the time {time:.6f}")
    return times, rigid(to_rotations(table[:, 4:]), table[:, 1:4])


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


def _are_rotations(matrices: Floats) -> bool:
    x, y, z = matrices.transpose(1, 0, 2)
    products = (x * x).sum(axis=1) - 1, (y * y).sum(axis=1) - 1, (x * y).sum(axis=1)
    errors = *products, np.cross(x, y) - z
    return all(np.abs(error).max() < 1e-3 for error in errors)
