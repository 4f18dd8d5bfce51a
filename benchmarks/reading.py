"""Each call of the sample API beside a careful script, on one core."""

import tempfile
import tomllib
from collections.abc import Callable, Iterator
from itertools import chain
from operator import methodcaller
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.careful import Script
from benchmarks.harness import Row, compare, real_data, report
from benchmarks.real_frames import compose

FRAMES = 8
IMREAD_MODES = {
    "image": cv2.IMREAD_COLOR_RGB,
    "nir": cv2.IMREAD_GRAYSCALE,
    "label": cv2.IMREAD_UNCHANGED,
}


def whole_frame(sample: ta.Sample) -> object:
    return sample.image(), sample.label(), sample.lidar()


def a2d2_rows(scratch: Path) -> Iterator[Row]:
    folder = compose(real_data(), scratch / "source", FRAMES)
    files, script = ta.open(folder), Script(folder)
    ta.convert(files, scratch / "pack", to="hdf5")
    pack, half = ta.open(scratch / "pack"), files.undistorted().resized(width=960, height=604)

    def case(name: str, dataset: ta.Dataset, ours: Callable, peer: Callable, target=None) -> Row:
        return compare(
            name,
            lambda: all(ours(sample) is not None for sample in dataset),
            lambda: all(peer(index) is not None for index in range(FRAMES)),
            target=target,
            items=FRAMES,
        )

    yield case("image, label and lidar", files, whole_frame, script.frame, 2.5)
    yield case("the same, undistorted", files.undistorted(), whole_frame, script.undistorted, 2)
    yield case("the same, undistorted and halved", half, whole_frame, script.half_size)
    yield case("the same, from a lossless pack", pack, whole_frame, script.frame, 8)
    for name in "image", "label", "lidar", "point_labels", "depth", "boxes":
        yield case(f"`{name}()`", files, getattr(ta.Sample, name), getattr(script, name))
    for name in "point_labels", "depth":
        plain = methodcaller(name, keep_hidden=True)
        yield case(f"`{name}(keep_hidden=True)`", files, plain, getattr(script, name))
    derive = methodcaller("instances", derived=True)
    yield case("`instances(derived=True)`", files, derive, script.instances)
    yield case("`draw.lidar_overlay()`", files, ta.draw.lidar_overlay, script.overlay)
    camera, xyz = files[0].camera, np.tile(files[0].lidar().xyz, (12, 1))
    yield compare(
        "`project()`, 98,000 points", lambda: camera.project(xyz), lambda: script.project(xyz)
    )


def vis_nir_rows() -> Iterator[Row]:
    folder = real_data() / "goose"
    sample = ta.open(folder)[0]
    vis, nir = (str(next(folder.rglob(f"*_{band}.png"))) for band in ("vis", "nir"))

    def ndvi() -> np.ndarray:
        red = cv2.imread(vis)[..., 2].astype(np.float32)
        infrared = cv2.resize(cv2.imread(nir, 0), red.shape[::-1]).astype(np.float32)
        return (infrared - red) / np.maximum(infrared + red, 1)

    yield compare("`ndvi()` of the GOOSE frame", sample.ndvi, ndvi)


def folder_row(name: str) -> Row:
    """Frames that all differ. The peer gives RGB too, but neither maps nor checks label values."""
    frames = ta.open(folder := real_data() / name)
    patterns = tomllib.loads((folder / "dataset.toml").read_text())
    modes = {kind: mode for kind, mode in IMREAD_MODES.items() if kind in patterns}

    def read(sample: ta.Sample, kind: str) -> np.ndarray:
        split, number = sample.key.split("/")
        return cv2.imread(folder / patterns[kind].format(split=split, id=number), modes[kind])

    return compare(
        f"{', '.join(modes)} of {name}'s {len(frames)} frames",
        lambda: [getattr(sample, kind)().shape for sample in frames for kind in modes],
        lambda: [read(sample, kind).shape for sample in frames for kind in modes],
        items=len(frames),
    )


if __name__ == "__main__":
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = chain(a2d2_rows(Path(scratch)), vis_nir_rows(), map(folder_row, ("camvid", "cwfid")))
        report("Reading: real files in the page cache, one core, for each frame", rows)
