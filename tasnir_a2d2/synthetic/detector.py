"""A stand-in for a 3D detector, so that scoring can be tried without training one."""

from pathlib import Path

import numpy as np

from devkit.errors import MissingError, RequestError, reading
from devkit.writing import write_file

_DEPTH_COLUMN = 13
_MISSED_SHARE, _DEPTH_NOISE_M = 0.1, 0.3


def write_detections(export: str | Path, folder: str | Path, *, seed: int = 0) -> Path:
    """Write KITTI results that imitate a detector: it misses some boxes, and moves the others.

    Args:
        export: The folder of `convert --to kitti`, whose labels are the starting point.
        folder: A new or empty folder for the results.
        seed: The seed of the errors.

    Returns:
        The folder, which `evaluate` takes as `predictions`.

    Raises:
        RequestError: The folder holds files.
        MissingError: The export has no labels.
    """
    folder, random = Path(folder), np.random.default_rng(seed)
    if any(folder.glob("*")):
        raise RequestError(f"{folder} holds files. Name a new or empty folder.")
    if not (labels := sorted(Path(export).glob("training/label_2/*.txt"))):
        raise MissingError(f"{export} has no KITTI labels in training/label_2.")
    for label in labels:
        lines = []
        with reading(label, "a KITTI label"):
            for row in map(str.split, label.read_text(encoding="utf-8").splitlines()):
                error = random.normal(0, _DEPTH_NOISE_M)
                row[_DEPTH_COLUMN] = f"{float(row[_DEPTH_COLUMN]) + error:.2f}"
                if random.random() > _MISSED_SHARE:
                    lines.append(f"{' '.join(row)} {np.exp(-abs(error)):.3f}\n")
        write_file(folder / label.name, "".join(lines).encode())
    return folder
