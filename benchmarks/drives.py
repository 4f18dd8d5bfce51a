"""A bus file and consecutive sweeps, on synthetic data of the real sizes.

python -m benchmarks.drives [--megabytes 185] [--seconds 4] [--density 1]
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import Row, in_new_process, milliseconds, peak_megabytes, report
from devkit.datasets.a2d2.bus import read_bus
from devkit.storage.folder import file_at

SIGNALS, BYTES_A_PAIR, ROUNDS = 22, 86, 3


def write_bus(path: Path, megabytes: float) -> None:
    """Write an indented bus file, with whole numbers in every third signal."""
    rng, count = np.random.default_rng(0), int(megabytes * 1e6 / BYTES_A_PAIR / SIGNALS)
    content = {}
    for number in range(SIGNALS):
        times = 1_533_906_414_000_000 + rng.integers(4900, 5100, count).cumsum()
        values = rng.normal(0, 30, count).round(3) if number % 3 else rng.integers(1000, size=count)
        pairs = [*zip(times.tolist(), values.tolist(), strict=True)]
        content[f"signal_{number}"] = {"unit": "Unit_Bar", "values": pairs}
    path.write_text(json.dumps(content, indent=4))


def our_bus(path: Path) -> object:
    return [signal.values.sum() for signal in read_bus(file_at(path)).signals.values()]


def plain_bus(path: Path) -> object:
    with path.open() as stream:
        return {name: np.array(signal["values"]) for name, signal in json.load(stream).items()}


def time_and_memory(load: Callable[[Path], object], path: Path, cache: Path) -> tuple[float, float]:
    os.environ["A2D2_CACHE"] = str(cache)
    return milliseconds(partial(load, path)), peak_megabytes()


def sweeps(folder: Path, quick: bool) -> tuple[float, float, float]:
    """Return the mean milliseconds of later sweeps, and peak memory half-way and at the end."""
    drive = ta.open(folder).drive()
    first, *others = range(drive.start_us + 800_000, drive.end_us - 150_000, 100_000)
    drive.sweep(first, quick=quick)
    runs = [(milliseconds(partial(drive.sweep, t, quick=quick)), peak_megabytes()) for t in others]
    return statistics.mean(time for time, _ in runs), runs[len(runs) // 2][1], runs[-1][1]


def bus_rows(folder: Path, megabytes: float) -> Iterator[Row]:
    in_new_process(write_bus, path := folder / "bus.json", megabytes)
    turns = [
        [in_new_process(time_and_memory, load, path, folder / f"cache{turn}") for load in loads]
        for turn, loads in enumerate([(our_bus, plain_bus, our_bus)] * ROUNDS)
    ]
    ours, plain, again = np.median(turns, axis=0).tolist()
    name = f"{path.stat().st_size / 1e6:.0f} MB bus file"
    yield Row(f"{name}, against json.load and NumPy", ours[0], plain[0], 3)
    yield Row(f"{name}, peak memory", ours[1], plain[1], 2, "MB")
    yield Row(f"{name}, second time, against 50 ms", again[0], 50, 1)


def sweep_rows(folder: Path, seconds: float, density: float) -> Iterator[Row]:
    ta.synthetic.write_drive(
        folder / "drive", seconds=seconds, images=False, lidar_density=density, compress=True
    )
    ta.convert(ta.open(folder / "drive"), folder / "pack", to="hdf5")
    for source, quick in ("drive", False), ("drive", True), ("pack", False):
        time, half_way, at_end = in_new_process(sweeps, folder / source, quick)
        name = f"{'quick ' * quick}sweep from {'a pack' if source == 'pack' else 'NPZ files'}"
        yield Row(f"{name}, against real time", time, 100, 1)
        yield Row(f"{name}, peak memory at the end against half-way", at_end, half_way, unit="MB")


def main(megabytes: float, seconds: float, density: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["A2D2_CACHE"] = f"{name}/cache"
        report(
            f"A synthetic bus, median of {ROUNDS} new processes", bus_rows(Path(name), megabytes)
        )
        print()
        conditions = f"A synthetic drive of {seconds:g} s, six cameras, lidar density {density:g}"
        report(conditions, sweep_rows(Path(name), seconds, density))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=185)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--density", type=float, default=1)
    main(**vars(parser.parse_args()))
