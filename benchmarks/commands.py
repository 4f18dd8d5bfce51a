"""Whole commands beside whole scripts, start-up included.

python -m benchmarks.commands [FRAMES [JOB ...]]
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, compare, real_data, report, side_by_side
from benchmarks.real_frames import compose

JOBS = {
    "info": "info {source}",
    "hdf5": "convert {source} --to hdf5 -o {out}",
    "kitti": "convert {source} --to kitti -o {out}",
    "semantic-kitti": "convert {source} --to semantic-kitti -o {out}",
    "cityscapes": "convert {source} --to cityscapes -o {out}",
    "coco": "convert {source} --to coco -o {out}",
    "overlay": "project {source} --as overlay -o {out}",
    "depth": "project {source} --as depth -o {out}",
    "points": "project {source} --as points -o {out}",
    "sheet": "visualize {source} -o {out}/sheet.png",
    "check": "check {source}",
    "stats": "stats {source}",
}


def job_row(job: str, source: Path, frames: int) -> Row:
    name = JOBS[job].replace(" {source}", "").partition(" -o")[0]
    ours, peer = JOBS[job].format(source=source, out="{out}"), f"{job} {source}"
    return side_by_side(f"`{name}`, {frames}", ours, peer, rounds=5 if frames == 1 else 1)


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
            yield job_row(job, source, count)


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
