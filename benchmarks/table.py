"""Building the table beside a careful script, and filters on a cached table.

    python -m benchmarks.table [--size 0.01]

The table is built from copies of the real A2D2 frame. The filters run on empty files with A2D2's
names, whose cached values are random numbers. At full size, these take 870,000 inodes.
"""

import argparse
import json
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks import careful
from benchmarks.harness import Row, compare, milliseconds, real_data, report
from benchmarks.real_frames import compose, frame_path
from devkit.core.table import measures
from devkit.core.table.records import Records
from devkit.datasets.a2d2.index import LABELLED_SCENES

WHERE = "nearest_pedestrian_m < 15 and abs(steering_wheel_angle) > 0.5"
_STEP_US = 33_333


class Script(careful.Script):
    def row(self, index: int) -> dict[str, float]:
        info = json.loads(Path(self.path(index, "camera", ".json")).read_text())
        blue, green, red, _ = cv2.mean(self.image(index))
        row = {"time": info["cam_tstamp"], "brightness": 0.299 * red + 0.587 * green + 0.114 * blue}
        counts = cv2.calcHist([self.label(index)], [0], None, [55], [0, 55]).ravel()
        row |= {f"share_{number}": share for number, share in enumerate(counts / counts.sum())}
        with np.load(self.path(index, "lidar", ".npz")) as npz:
            row["points"] = len(npz["reflectance"])
        for box in json.loads(Path(self.path(index, "label3D", ".json")).read_text()).values():
            name, distance = box["class"], np.hypot(*box["center"][:2])
            row[f"boxes_{name}"] = row.get(f"boxes_{name}", 0) + 1
            row[f"nearest_{name}"] = min(row.get(f"nearest_{name}", distance), distance)
        return row

    def rows(self, threads: int) -> list[dict[str, float]]:
        with ThreadPoolExecutor(threads) as pool:  # OpenCV releases the interpreter's lock
            return list(pool.map(self.row, range(len(self.stems))))


def use_empty_cache(scratch: Path) -> None:
    os.environ["A2D2_CACHE"] = str(scratch / f"cache-{uuid.uuid4().hex}")


def building(scratch: Path, frames: int, cores: int) -> Row:
    folder = compose(real_data(), scratch / f"real-{cores}", frames)
    script = Script(folder)

    def ours(count: int = frames):
        use_empty_cache(scratch)
        return ta.open(folder)[:count].table(workers=cores)

    own, peer = ours(1).row(0, named=True), script.row(0)
    pairs = ("points", "points"), ("boxes_car", "boxes_Car"), ("share_car", "share_0")
    own["share_car"] = ta.open(folder)[:1].as_stored().table("share_car_1")["share_car_1"].item()
    if not all(np.isclose(own[one], peer[other]) for one, other in pairs):
        sys.exit("The two sides disagree.")
    name = f"build, a frame of {frames}, on {cores} core{'s' * (cores > 1)}; a careful script"
    options = {"target": 2, "rounds": 3 if cores == 1 else 1, "items": frames, "warm_up": False}
    return compare(name, ours, lambda: script.rows(cores), **options)


def write_cached(folder: Path, frames: int) -> int:
    """Write empty frames and their cached records, and count those that meet the condition."""
    random = np.random.default_rng(0)
    angles = []
    for scene, numbers in zip(LABELLED_SCENES, np.array_split(range(frames), 23), strict=True):
        for kind in "camera", "label3D":
            head = str(frame_path(folder / scene, kind, 0, "json")).removesuffix("000000000.json")
            for number in numbers:
                os.close(os.open(f"{head}{number:09}.json", os.O_CREAT))
        times, degrees = (numbers * _STEP_US).tolist(), random.uniform(0, 60, len(numbers))
        angles += np.radians(degrees).tolist()
        signals = {
            "steering_angle_calculated": ("Unit_DegreOfArc", degrees.tolist()),
            "steering_angle_calculated_sign": (None, (numbers % 2).tolist()),
        }
        bus = {
            n: {"unit": u, "values": [*zip(times, v, strict=True)]} for n, (u, v) in signals.items()
        }
        (folder / f"{scene.replace('_', '')}_bus_signals.json").write_text(json.dumps(bus))
    dataset, distances = ta.open(folder), random.uniform(2, 80, frames)
    values = {
        measures.TIME: ({"timestamp_us": number * _STEP_US} for number in range(frames)),
        measures.BOXES: ({"nearest_pedestrian_m": metres} for metres in distances.tolist()),
    }
    for measure, found in values.items():
        stamps = measure.stamps(dataset, dataset.rows).tolist()
        records = [{"row": n, "stamp": stamps[n], **each} for n, each in enumerate(found)]
        Records.of(dataset, measure).add(records)
    for scene in dataset.scenes:
        dataset.raw_bus(scene)  # the parsed bus files are cached too
    return int(np.count_nonzero((distances < 15) & (np.array(angles) > 0.5)))


def filtering(scratch: Path, frames: int, limit_ms: int) -> Iterator[Row]:
    use_empty_cache(scratch)
    expected = write_cached(folder := scratch / f"empty-{frames}", frames)
    dataset = ta.open(folder)
    first = milliseconds(lambda: dataset.select(where=WHERE))
    if len(dataset.select(where=WHERE)) != expected:
        sys.exit("The filter gives other frames than NumPy.")
    later = compare("", lambda: dataset.select(where=WHERE), lambda: None).ours
    yield Row(f"filter {frames:,} frames; the limit", later, limit_ms, target=1)
    files = [str(path) for path in folder.glob("*/*/*/*.json")]
    bare = milliseconds(lambda: list(map(os.stat, files)))
    yield Row("the first filter after opening, which checks each file; bare os.stat", first, bare)


def rows(scratch: Path, size: float) -> Iterator[Row]:
    yield building(scratch, max(2, round(32 * size)), cores=1)
    yield building(scratch, max(2, round(256 * size)), cores=2)
    for frames, limit_ms in (41_277, 100), (392_556, 500):
        yield from filtering(scratch, round(frames * size), limit_ms)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=float, default=1, help="the share of the frames to use")
    size = parser.parse_args().size
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        report("The table of frames", rows(Path(scratch), size))


if __name__ == "__main__":
    main()
