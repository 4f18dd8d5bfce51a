"""The identity, true position and class of the lidar returns that were written."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, Ints
from devkit.errors import reading
from tasnir_a2d2.synthetic.lidar import Returns, Scanner
from tasnir_a2d2.synthetic.output import TRUTH_FOLDER
from tasnir_a2d2.synthetic.rig import LIDARS

_RECORD = np.dtype([("time_us", "<i8"), ("xyz", "<f4", 3), ("sensor", "u1"), ("label", "u1")])


@dataclass(frozen=True)
class TrueReturns:
    """Each valid return that is in some file, once, in order of time."""

    records: Array = field(repr=False)  # mapped from disk
    clock_lag_us: int

    def __len__(self) -> int:
        return len(self.records)

    @property
    def time_us(self) -> Ints:
        """On the cameras' clock: a drive's `rectime`."""
        return np.asarray(self.records["time_us"])

    @property
    def lidar_timestamp_us(self) -> Ints:
        """On the lidars' clock: the files' `timestamp`."""
        return self.time_us - self.clock_lag_us

    @property
    def sensor(self) -> Array:
        """The lidars' names."""
        return np.asarray(np.array(LIDARS)[self.records["sensor"]])

    @property
    def xyz(self) -> Floats:
        """(N, 3) in the world, without noise."""
        return np.asarray(self.records["xyz"], np.float64)

    @property
    def label(self) -> Array:
        """Ids of the taxonomy a2d2-38."""
        return np.asarray(self.records["label"])

    def __getitem__(self, which: Array | slice) -> "TrueReturns":
        return TrueReturns(self.records[which], self.clock_lag_us)

    def find(self, sensor: ArrayLike, time_us: ArrayLike) -> Ints:
        """Indices of returns, by lidar name and time on the cameras' clock; -1 for none such."""
        names, which = np.unique(sensor, return_inverse=True)
        ids = np.array([LIDARS.index(name) for name in names], np.int64)[which]
        wanted = np.asarray(time_us, np.int64) * len(LIDARS) + ids
        places = np.searchsorted(self._identities, wanted).clip(max=len(self) - 1)
        return np.where(self._identities[places] == wanted, places, -1)

    @cached_property
    def _identities(self) -> Ints:
        return np.asarray(self.time_us * len(LIDARS) + self.records["sensor"])


def returns_file(part: str) -> str:
    return f"{TRUTH_FOLDER}/{part}-returns.bin"


def return_records(scanner: Scanner, returns: Returns) -> bytes:
    """For the returns file, which takes them in order of time."""
    records = np.empty(len(returns["sensor"]), _RECORD)
    records["time_us"], records["sensor"] = returns["time_us"], returns["sensor"]
    records["xyz"] = returns["world"].T
    records["label"] = scanner.labels[returns["solid"]]
    return records[np.argsort(returns["time_us"] * len(LIDARS) + returns["sensor"])].tobytes()


def load_returns(path: Path, clock_lag_us: int) -> TrueReturns:
    with reading(path, "lidar returns"):
        records = np.memmap(path, _RECORD, "r") if path.stat().st_size else np.empty(0, _RECORD)
    return TrueReturns(records, clock_lag_us)
