"""`a2d2 calibrate intrinsics` beside OpenCV's usual recipe, on synthetic full-size pictures."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import Row, report, side_by_side

BOARD = 9, 6


def plain_calibration(folder: str) -> None:
    """It does not judge whether the views determine the lens, and draws nothing."""
    views, until = [], (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-3)
    for file in Path(folder).glob("*.png"):
        grey = cv2.imread(file, cv2.IMREAD_GRAYSCALE)
        found, corners = cv2.findChessboardCorners(grey, BOARD)
        if found:
            views.append(cv2.cornerSubPix(grey, corners, (11, 11), (-1, -1), until))
    squares = np.float32([(x, y, 0) for y in range(BOARD[1]) for x in range(BOARD[0])])
    print(cv2.calibrateCamera([squares] * len(views), views, grey.shape[::-1], None, None)[1])


def rows(scratch: Path) -> Iterator[Row]:
    from tests.mapping.scenes import write_boards  # which the peer's process need not load

    for count in 12, 60:
        write_boards(folder := scratch / str(count), "front_center", seed=5, count=count, scale=1)
        ours = f"calibrate intrinsics {folder} --board 9x6 --lens telecam -o {{out}}"
        yield side_by_side(f"`calibrate intrinsics`, {count}", ours, f"lenses {folder}", rounds=3)


if __name__ == "__main__":
    if sys.argv[1:]:
        plain_calibration(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as name:
            report("By number of pictures, with both sides' peak memory", rows(Path(name)))
