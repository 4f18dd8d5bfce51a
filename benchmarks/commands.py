"""Whole commands beside whole scripts, start-up included.

python -m benchmarks.commands [FRAMES [JOB ...]]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, compare, real_data, report
from benchmarks.real_frames import compose

JOBS = {
    "info": "info {}",
    "hdf5": "convert {} --to hdf5 -o {}",
    "kitti": "convert {} --to kitti -o {}",
    "semantic-kitti": "convert {} --to semantic-kitti -o {}",
    "cityscapes": "convert {} --to cityscapes -o {}",
    "coco": "convert {} --to coco -o {}",
    "overlay": "project {} --as overlay -o {}",
    "depth": "project {} --as depth -o {}",
    "points": "project {} --as points -o {}",
    "sheet": "visualize {} -o {}/sheet.png",
    "check": "check {}",
    "stats": "stats {}",
}
_MEASURED = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def peak_of(module: str, *arguments: object) -> float:
    """Run a module in a new process, and return its peak in megabytes."""
    command = [sys.executable, "-c", _MEASURED, module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, check=True)
    return int(result.stdout.split()[-1]) / 1024


def job_row(job: str, source: Path, frames: int, scratch: Path) -> Row:
    peaks = {}

    def ours() -> None:
        out = Path(tempfile.mkdtemp(dir=scratch), "out")
        peaks["ours"] = peak_of("tasnir_a2d2", *JOBS[job].format(source, out).split())

    def peer() -> None:
        out = Path(tempfile.mkdtemp(dir=scratch), "out")
        peaks["peer"] = peak_of("benchmarks.scripts", job, source, out)

    scratch.mkdir()
    row = compare(job, ours, peer, rounds=3 if frames == 1 else 1, warm_up=frames == 1)
    shutil.rmtree(scratch)
    name = f"`{JOBS[job].replace(' {}', '', 1).partition(' -o')[0]}`, {frames}"
    return Row(f"{name} ({peaks['ours']:.0f} and {peaks['peer']:.0f} MB)", row.ours, row.peer)


def start_up() -> Iterator[Row]:
    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    for name, arguments in [
        ("import tasnir_a2d2", ["-c", "import tasnir_a2d2"]),
        ("a2d2 --help", ["-m", "tasnir_a2d2", "--help"]),
    ]:
        row = compare(name, lambda a=arguments: python(*a), lambda: python("-c", "import cv2"))
        yield Row(f"`{name}`, against `import cv2`", row.ours, row.peer)


def rows(folder: Path, most: int, jobs: list[str]) -> Iterator[Row]:
    yield from start_up()
    sources = {count: compose(real_data(), folder / str(count), count) for count in (1, most)}
    for job in jobs:
        for count, source in sources.items():
            yield job_row(job, source, count, folder / "out")


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as name:
        conditions = (
            "Commands on one core, by number of full-size frames, with both sides' peak memory"
        )
        report(
            conditions,
            rows(Path(name), int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2:] or [*JOBS]),
        )
