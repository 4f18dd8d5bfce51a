"""The hand-written NPZ reader, bus parser and rotations, each beside the best library call.

python -m benchmarks.plumbing [--megabytes 185]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.drives import write_bus
from benchmarks.harness import Row, compare, in_new_process, peak_megabytes, real_data, report
from devkit.datasets.a2d2.bus import parse_bus
from devkit.errors import MAX_POINTS
from devkit.formats.npz import Npz
from devkit.storage.folder import file_at

CLOUD_KEYS = "points", "reflectance", "timestamp", "lidar_id"
BUS_ROUNDS = 3
# Both processes load the same modules of this project, as a command would.
TRAJECTORY = """
import numpy as np
from devkit.geometry.transform import slerp, to_rotations
poses = to_rotations(np.random.default_rng(0).normal(size=(1000, 4)))
"""
OUR_SLERP = "slerp(poses[:-1], poses[1:], np.full(999, 0.5))"
SCIPY_SLERP = """
from scipy.spatial.transform import Rotation, Slerp
Slerp(np.arange(1000), Rotation.from_matrix(poses))(np.arange(999) + 0.5).as_matrix()
"""


class Signal(msgspec.Struct):
    values: list[tuple[float, float]]
    unit: str | None = None


def npz_row() -> Row:
    path = next((real_data() / "a2d2").rglob("*_lidar_*.npz"))

    def ours() -> object:
        return [*map(Npz(file_at(path), 3 * MAX_POINTS).read, CLOUD_KEYS)]

    def numpy() -> object:
        with np.load(path) as arrays:
            return [arrays[key] for key in CLOUD_KEYS]

    return compare("a real cloud, against `np.load`", ours, numpy, rounds=101)


def our_bus(path: Path) -> object:
    with path.open("rb") as stream:
        return parse_bus(stream)


def msgspec_bus(path: Path) -> object:
    signals = msgspec.json.decode(path.read_bytes(), type=dict[str, Signal])
    # For a list of pairs, np.fromiter is faster than np.array.
    return {
        name: np.fromiter(chain.from_iterable(signal.values), float).reshape(-1, 2)
        for name, signal in signals.items()
    }


def cpu_time_and_memory(load: Callable[[Path], object], path: Path) -> tuple[float, float]:
    start = time.process_time()
    load(path)
    return (time.process_time() - start) * 1e3, peak_megabytes()


def bus_rows(megabytes: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_bus, path := Path(folder, "bus.json"), megabytes)
        turns = [
            [in_new_process(cpu_time_and_memory, load, path) for load in (our_bus, msgspec_bus)]
            for _ in range(BUS_ROUNDS)
        ]
    times, peaks = np.median(turns, axis=0).T.tolist()
    yield Row(f"{megabytes:g} MB bus file, CPU time against msgspec and NumPy", *times)
    yield Row(f"{megabytes:g} MB bus file, peak memory", *peaks, unit="MB")


def rows(megabytes: float) -> Iterator[Row]:
    yield npz_row()
    yield from bus_rows(megabytes)
    yield compare(
        "a new process that interpolates 1,000 poses, against SciPy",
        lambda: subprocess.run([sys.executable, "-c", TRAJECTORY + OUR_SLERP], check=True),
        lambda: subprocess.run([sys.executable, "-c", TRAJECTORY + SCIPY_SLERP], check=True),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=185)
    report("Hand-written code beside library calls", rows(parser.parse_args().megabytes))
