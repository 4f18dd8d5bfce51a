"""What the table reads from the files of one frame. This code runs in the worker processes."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from devkit.arrays import Array, Ints, RunLengths
from devkit.core import vegetation
from devkit.core.sample import Sample
from devkit.core.view import View
from devkit.errors import DataError

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset

Record = dict[str, Any]
"""The numbers, texts and lists that one measure reads from one frame."""

INDEX_RANGES = {"ndvi": (-1.0, 1.0), "evi": (-0.34, 2.0)}
"""The first and the last edge of each vegetation index's histogram."""
INDEX_BINS_PER_UNIT = 50
_LUMA = 0.299, 0.587, 0.114  # the weights of red, green and blue in ITU-R BT.601


@dataclass(frozen=True)
class Measure:
    """Values that come from the same files of a frame, and so are computed and cached together."""

    name: str
    read: Callable[[Sample], Record]
    needs: tuple[str, ...]
    """A frame is read if it has one of these modalities, or always if there are none."""
    parts: tuple[str, ...]
    """The files that the values depend on, as `Source.part_stamps` names them."""
    uses_pixels: bool = False
    """Whether undistortion, crops and resizes change the values."""
    revision: int = 1
    """Raise it when `read` changes its results, so that cached ones are computed again."""

    def stamps(self, dataset: "Dataset", rows: Ints) -> Ints:
        """Return a hash for each catalog row that changes when the files of this measure do."""
        needs_lens = self.uses_pixels and dataset.view.undistort
        texts = dataset.source.part_stamps(rows, self.parts + ("calibration",) * needs_lens)
        return hashes(texts)


def hashes(texts: Sequence[str]) -> Ints:
    """Hash each text to 64 bits, with the same result on every machine."""
    encoded = (text.encode(errors="backslashreplace") for text in texts)
    return np.frombuffer(b"".join(hashlib.sha256(text).digest()[:8] for text in encoded), "<i8")


def column_name(name: str) -> str:
    """Write a name in lower case, with `_` for each run of characters but letters and digits."""
    return re.sub(r"[\W_]+", "_", name.lower())


def areas(ids: Array) -> dict[int, int]:
    """Count the pixels of each id, by run-length encoding, which is fast on masks."""
    runs = RunLengths.of(ids)
    counts = np.bincount(runs.values(ids), runs.lengths)
    return {int(value): int(counts[value]) for value in np.flatnonzero(counts)}


def _read_time(sample: Sample) -> Record:
    return {"timestamp_us": sample.timestamp_us}


def _read_image(sample: Sample) -> Record:
    image = sample.image()
    return {"brightness": float(np.dot(cv2.mean(image)[:3], _LUMA) / np.iinfo(image.dtype).max)}


def _read_lidar(sample: Sample) -> Record:
    return {"points": len(sample.lidar())}


def _read_label(sample: Sample) -> Record:
    """Count the pixels of each stored class, so that the result serves every taxonomy."""
    label = sample.with_view(View(sample.view.undistort, sample.view.steps)).label()
    return {f"pixels_{number}": count for number, count in areas(label).items()}


def _read_boxes(sample: Sample) -> Record:
    boxes = sample.stored_boxes()
    record: Record = {
        "categories": [box.category for box in boxes],
        "distances_m": [math.hypot(*box.center[:2]) for box in boxes],
        "azimuths_deg": [math.degrees(math.atan2(box.center[1], box.center[0])) for box in boxes],
    }
    for name, distance in zip(
        map(column_name, record["categories"]), record["distances_m"], strict=True
    ):
        count, nearest = f"boxes_{name}", f"nearest_{name}_m"
        record[count] = record.get(count, 0) + 1
        record[nearest] = min(record.get(nearest, distance), distance)
    return record


def _read_vegetation(sample: Sample) -> Record:
    image, nir, covered = sample.image(), sample.nir(), sample.nir_mask()
    mask = covered.view(np.uint8)
    record: Record = {"nir_pixels": int(np.count_nonzero(covered))}
    for name, (low, high) in INDEX_RANGES.items() if record["nir_pixels"] else ():
        values = getattr(vegetation, name)(image, nir)
        mean, deviation = (figure.item() for figure in cv2.meanStdDev(values, mask=mask))
        # OpenCV takes the range as float32, in which only these whole numbers are exact.
        counts = cv2.calcHist([values], [0], mask, [4 * INDEX_BINS_PER_UNIT], [-1, 3]).ravel()
        first, last = (round((edge + 1) * INDEX_BINS_PER_UNIT) for edge in (low, high))
        counts[last - 1] += counts[last]  # the last bin includes its upper edge
        histogram = counts[first:last].astype(np.int64).tolist()
        record |= {name: mean, f"{name}_deviation": deviation, f"{name}_histogram": histogram}
    return record


TIME = Measure("time", _read_time, (), ("info", "bus"))
IMAGE = Measure("image", _read_image, ("image",), ("image",), uses_pixels=True)
LIDAR = Measure("lidar", _read_lidar, ("lidar",), ("lidar", "calibration"))
LABEL = Measure("label", _read_label, ("label",), ("label",), uses_pixels=True)
BOXES = Measure("boxes", _read_boxes, ("boxes",), ("boxes", "calibration"))
VEGETATION = Measure("vegetation", _read_vegetation, ("nir",), ("image", "nir"), uses_pixels=True)


def read_task(
    dataset: "Dataset", measures: Sequence[Measure], task: tuple[Ints, Array]
) -> tuple[int, list[list[Record]], dict[int, str]]:
    """Read some frames. Each of their images is decoded once, however many measures use it.

    Args:
        dataset: Any selection of the data, in the view to measure.
        measures: The M measures.
        task: N catalog rows, and the (N, M) mask of the measures to read for each.

    Returns:
        N, the records of each measure with their `row` and `stamp`, and the error by damaged row.
    """
    rows, wanted = task
    # A file that changes during the reading then has an old stamp, and is read again next time.
    stamps = [iter(m.stamps(dataset, rows[wanted[:, n]]).tolist()) for n, m in enumerate(measures)]
    records: list[list[Record]] = [[] for _ in measures]
    errors: dict[int, str] = {}
    for sample, flags in zip(dataset.with_rows(rows), wanted.tolist(), strict=True):
        sample = sample.cached()
        for number in (number for number, flag in enumerate(flags) if flag):
            stamp = next(stamps[number])
            try:
                values = measures[number].read(sample)
            except DataError as error:
                errors.setdefault(sample.row, str(error))
            else:
                records[number].append({"row": sample.row, "stamp": stamp, **values})
    return len(rows), records, errors
