"""The exporters on full-size frames: speed on one core, size, two workers, and memory.

python -m benchmarks.exports [FRAMES [ROUNDS [FORMAT ...]]]

The peer of `xmuda` is xMUDA's own preprocessing. Set XMUDA to a clone of valeoai/xmuda_journal.
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2

import tasnir_a2d2 as ta
from benchmarks import export_peers
from benchmarks.harness import Row, compare, milliseconds, real_data, report
from benchmarks.real_frames import compose, compose_drive

FORMATS = "kitti", "semantic-kitti", "cityscapes", "coco", "yolo", "xmuda", "colmap", "mcap"
_YOLO_CASES = {
    "yolo, polygons": ({"segment": True}, partial(export_peers.yolo, segment=True)),
    "yolo, signs": ({"objects": "Traffic sign,Traffic signal"}, export_peers.yolo_signs),
}
_PEAK = """
import logging, sys, tasnir_a2d2 as ta
from benchmarks.harness import peak_megabytes
logging.disable(logging.WARNING)
ta.convert(ta.open(sys.argv[1]), sys.argv[2], to=sys.argv[3], limit=int(sys.argv[4]), workers=1)
print(peak_megabytes())
"""


def ours(to: str, source: Path, out: Path, **options: object) -> None:
    ta.convert(ta.open(source), out, to=to, **{"workers": 1, **options})


def fresh(write: Callable[[Path], object], folder: Path) -> Callable[[], object]:
    """A new folder for each round, so that nothing is resumed and no deleting is timed."""
    folder.mkdir(parents=True)
    return lambda: write(Path(tempfile.mkdtemp(dir=folder)))


def megabytes(folder: Path) -> float:
    return sum(p.stat().st_size for p in next(folder.iterdir()).rglob("*") if p.is_file()) / 1e6


def against_peer(to: str, source: Path, out: Path, frames: int, rounds: int) -> Iterator[Row]:
    if to == "xmuda" and "XMUDA" not in os.environ:
        print("xmuda is not compared: set XMUDA to a clone of its code.", file=sys.stderr)
        return
    cases = {to: ({}, getattr(export_peers, to.replace("-", "_")))}
    target = 5 if to == "xmuda" else 2
    for name, (options, peer) in (cases | (_YOLO_CASES if to == "yolo" else {})).items():
        mine, theirs = out / name / "ours", out / name / "peer"
        sides = (
            fresh(partial(ours, to, source, **options), mine),
            fresh(partial(peer, source), theirs),
        )
        yield compare(f"{name}, a frame", *sides, target=target, rounds=rounds, items=frames)
        yield Row(f"{name}, size", megabytes(mine), megabytes(theirs), 1 / 1.25, "MB")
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


def rows(folder: Path, frames: int, rounds: int, formats: Sequence[str]) -> Iterator[Row]:
    def source(to: str, count: int) -> Path:
        make = compose_drive if to in ("colmap", "mcap") else compose
        path = folder / f"{make.__name__}-{count}"
        if not path.exists():
            make(real_data(), path, count)
            if make is compose:  # xMUDA's preprocessing reads it
                shutil.copyfile(
                    next(real_data().glob("a2d2/**/class_list.json")), path / "class_list.json"
                )
        return path

    cores, out = os.sched_getaffinity(0), folder / "out"
    cv2.setNumThreads(1)
    for to in formats:
        short, long = source(to, frames), source(to, 10 * frames)
        os.sched_setaffinity(0, {min(cores)})
        yield from against_peer(to, short, out, frames, rounds)
        os.sched_setaffinity(0, cores)
        yield two_workers(to, long, out, 10 * frames)
        yield memory(to, long, out, 10 * frames)


def main(frames: int = 30, rounds: int = 3, *formats: str) -> None:
    logging.getLogger("tasnir_a2d2").setLevel(logging.ERROR)  # these frames have no val split
    conditions = (
        f"{frames} frames of 1920x1208 made of the same real files, and ten times as many for "
        "workers (start-up included) and memory. The drive has one camera, with the real "
        "image and synthetic lidar and bus. Files are in the page cache"
    )
    with tempfile.TemporaryDirectory() as folder:
        report(conditions, rows(Path(folder), frames, rounds, formats or FORMATS))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
