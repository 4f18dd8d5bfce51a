"""`a2d2 calibrate intrinsics` beside OpenCV's usual recipe, on synthetic full-size images."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, report, side_by_side
from tests.devkit.mapping.scenes import write_boards


def rows(scratch: Path) -> Iterator[Row]:
    for count in 12, 60:
        write_boards(folder := scratch / str(count), "front_center", seed=5, count=count, scale=1)
        ours = f"calibrate intrinsics {folder} --board 9x6 --lens telecam -o {{out}}"
        yield side_by_side(
            f"`calibrate intrinsics`, {count}", ours, f"intrinsics {folder}", rounds=3
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        report("By number of images, with both sides' peak memory", rows(Path(name)))
