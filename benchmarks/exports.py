"""The exporters on full-size frames: speed on one core, size, two workers, and memory.

python -m benchmarks.exports [FRAMES [ROUNDS]]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2

import tasnir_a2d2 as ta
from benchmarks import export_peers
from benchmarks.harness import Row, compare, milliseconds, real_data, report
from benchmarks.real_frames import compose, compose_drive

FORMATS = "kitti", "semantic-kitti", "cityscapes", "coco", "mcap"
_PEAK = """
import sys, tasnir_a2d2 as ta
from benchmarks.harness import peak_megabytes
ta.convert(ta.open(sys.argv[1]), sys.argv[2], to=sys.argv[3], limit=int(sys.argv[4]), workers=1)
print(peak_megabytes())
"""


def ours(to: str, source: Path, out: Path, **options: int) -> None:
    ta.convert(ta.open(source), out, to=to, **{"workers": 1, **options})


def fresh(write: Callable[[Path], object], folder: Path) -> Callable[[], object]:
    """A new folder for each round, so that nothing is resumed and no deleting is timed."""
    folder.mkdir(parents=True)
    return lambda: write(Path(tempfile.mkdtemp(dir=folder)))


def megabytes(folder: Path) -> float:
    return sum(p.stat().st_size for p in next(folder.iterdir()).rglob("*") if p.is_file()) / 1e6


def against_peer(to: str, source: Path, out: Path, frames: int, rounds: int) -> Iterator[Row]:
    peer = getattr(export_peers, to.replace("-", "_"))
    sides = (
        fresh(partial(ours, to, source), out / "ours"),
        fresh(partial(peer, source), out / "peer"),
    )
    yield compare(f"{to}, a frame", *sides, target=2, rounds=rounds, items=frames)
    yield Row(f"{to}, size", megabytes(out / "ours"), megabytes(out / "peer"), 1 / 1.25, "MB")
    shutil.rmtree(out)


def two_workers(to: str, source: Path, out: Path, frames: int) -> Row:
    options = {"frames_per_file": frames // 4} if to == "mcap" else {}
    times = []
    for workers in 2, 1, 2, 1:  # the first run pays for memory that the page cache has not used
        times.append(milliseconds(partial(ours, to, source, out, workers=workers, **options)))
        shutil.rmtree(out)
    two, one = min(times[::2]) / frames, min(times[1::2]) / frames
    return Row(f"{to}, two workers against one", two, one, 1.8)


def memory(to: str, source: Path, out: Path, frames: int) -> Row:
    peaks = []
    for limit in frames, frames // 10:
        command = [sys.executable, "-c", _PEAK, source, out, to, str(limit)]
        peaks.append(float(subprocess.check_output(command)))
        shutil.rmtree(out)
    return Row(f"{to}, peak at {frames} frames against a tenth", *peaks, 0.9, "MB")


def rows(folder: Path, frames: int, rounds: int) -> Iterator[Row]:
    def source(to: str, count: int) -> Path:
        make = compose_drive if to == "mcap" else compose
        path = folder / f"{make.__name__}-{count}"
        return path if path.exists() else make(real_data(), path, count)

    cores, out = os.sched_getaffinity(0), folder / "out"
    cv2.setNumThreads(1)
    for to in FORMATS:
        short, long = source(to, frames), source(to, 10 * frames)
        os.sched_setaffinity(0, {min(cores)})
        yield from against_peer(to, short, out, frames, rounds)
        os.sched_setaffinity(0, cores)
        yield two_workers(to, long, out, 10 * frames)
        yield memory(to, long, out, 10 * frames)


def main(frames: int = 30, rounds: int = 3) -> None:
    conditions = (
        f"{frames} frames of 1920x1208 made of the same real files, and ten times as many for "
        "workers (start-up included) and memory. The drive for mcap has one camera, with the real "
        "image and synthetic lidar and bus. Files are in the page cache"
    )
    with tempfile.TemporaryDirectory() as folder:
        report(conditions, rows(Path(folder), frames, rounds))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
