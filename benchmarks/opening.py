"""Opening A2D2's names from a folder and from tars, and reading files from both.

    python -m benchmarks.opening [--size 0.01] [--scratch DIR]

The named files are empty; at full size they take 1.4 million inodes, and their tars 0.75 GB.
The reads are of the real files. All but one case are in the page cache.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, count, islice, product
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import Row, compare, milliseconds, real_data, report
from benchmarks.real_frames import compose
from devkit.datasets.a2d2.index import CAMERAS
from devkit.storage import File
from devkit.storage.locations import store_at

FRAMES, NAMES = 41_277, 1_435_030
_KINDS = {
    "camera_lidar_semantic": ["camera.png", "camera.json", "label.png", "lidar.npz"],
    "camera_lidar": ["camera.png", "camera.json", "lidar.npz"],
}
_PEAK = (
    "import sys, tasnir_a2d2 as ta; from benchmarks.harness import peak_megabytes; "
    "ta.open(sys.argv[1:]); print(peak_megabytes())"
)


def names(root: str, scenes: list[str]) -> Iterator[str]:
    for number in count():
        for scene, camera, kind in product(scenes, CAMERAS, _KINDS[root]):
            folder, suffix = kind.split(".")
            name = f"{scene.replace('_', '')}_{folder}_{camera.replace('_', '')}_{number:09d}"
            yield f"{root}/{scene}/{folder}/cam_{camera}/{name}.{suffix}"


def write(scratch: Path, paths: Iterator[str]) -> None:
    """As empty files, and as tars that are split up like the publisher's."""
    tars = defaultdict(list)
    for path in paths:
        root, scene, kind, camera, _ = path.split("/")
        tars[f"{root}-{scene}_{kind}_{camera}" if root == "camera_lidar" else root].append(path)
    for name, members in tars.items():
        for folder in {member.rpartition("/")[0] for member in members}:
            (scratch / "folder" / folder).mkdir(parents=True)
        with tarfile.open(scratch / f"{name}.tar", "w", format=tarfile.GNU_FORMAT) as archive:
            for member in members:
                (scratch / "folder" / member).touch()
                archive.addfile(tarfile.TarInfo(member))


def walk(folder: str | Path) -> int:
    with os.scandir(folder) as entries:
        return sum([walk(entry.path) if entry.is_dir() else 1 for entry in entries])


def opening(scratch: Path, size: float) -> Iterator[Row]:
    frames, total, folder = round(FRAMES * size), round(NAMES * size), scratch / "folder"
    labelled = names("camera_lidar_semantic", [f"201811{day:02d}_120000" for day in range(1, 24)])
    write(scratch, islice(labelled, 4 * frames))
    drives = names("camera_lidar", ["20180810_150607", "20190401_121727", "20190401_145936"])
    write(scratch, islice(drives, total - 4 * frames))
    for what, path in (
        (f"{frames:,} frames", folder / "camera_lidar_semantic"),
        (f"{total:,} names", folder),
    ):
        ours, bare = (lambda path=path: ta.open(path)), (lambda path=path: walk(path))
        yield compare(f"open {what}; a bare os.scandir walk", ours, bare, target=1 / 3, rounds=5)
    tars = sorted(scratch.glob("*.tar"))
    first, listed = milliseconds(lambda: ta.open(tars)), milliseconds(lambda: list_with_tar(tars))
    yield Row(f"index {len(tars)} tars, once; tar -t", first, listed)
    bare = milliseconds(lambda: list_with_tarfile(tars))
    yield Row("the same; their names from Python's tarfile", first, bare)
    cached = compare("", lambda: ta.open(tars), lambda: None, rounds=5).ours
    yield Row("open the tars from their cached indexes; the limit", cached, 1000, target=1)
    if ta.open(tars).keys() != ta.open(folder).keys():
        sys.exit("The tars and the folder give different frames.")
    for what, sources in (("folder", [folder]), ("tars", tars)):
        peak = subprocess.check_output([sys.executable, "-c", _PEAK, *sources])
        yield Row(f"peak memory, opening the {what}; the limit", float(peak), 300, 1, "MB")


def image_folder(scratch: Path, frames: int) -> Iterator[Row]:
    """Without a `dataset.toml`, so that the layout is found from the paths."""
    for split, kind in product(("train", "val"), ("rgb", "nir", "labels")):
        (folder := scratch / split / kind).mkdir(parents=True)
        cv2.imwrite(first := folder / "frame_000000.png", np.zeros((8, 8), np.uint8))
        for number in range(1, frames // 2):
            os.link(first, folder / f"frame_{number:06}.png")
    yield compare(
        f"open an image folder of {3 * frames:,} files; a bare os.scandir walk",
        lambda: ta.open(scratch, classes=["soil", "plant"]),
        lambda: walk(scratch),
        target=1 / 3,
        rounds=5,
    )


def list_with_tar(tars: list[Path]) -> None:
    for path in tars:
        subprocess.run(["tar", "-tf", path], stdout=subprocess.DEVNULL, check=True)


def list_with_tarfile(tars: list[Path]) -> None:
    for path in tars:
        with tarfile.open(path) as archive:
            archive.getnames()


def from_disk(scratch: Path, frames: int) -> Iterator[Row]:
    """Between the headers of real tars lie megabytes, so that each header costs a read."""

    def uncached(work: Callable[[], object]) -> float:
        os.utime(tar)  # which outdates its index
        with tar.open("rb") as stream:
            os.fsync(stream)
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return milliseconds(work)

    folder, tar = compose(real_data(), scratch / "frames", frames), scratch / "frames.tar"
    subprocess.run(["tar", "-chf", tar, "--hard-dereference", "-C", folder, "."], check=True)
    sides = (lambda: ta.open(tar)), (lambda: list_with_tar([tar]))
    times = (statistics.median(uncached(side) for _ in range(5)) for side in sides)
    yield Row(f"index a tar of {frames:,} real frames, from the disk; tar -t", *times)
    tar.unlink()


def reading(scratch: Path, repeats: int) -> Iterator[Row]:
    folder = shutil.copytree(real_data() / "a2d2", scratch / "real", copy_function=shutil.copyfile)
    tar = shutil.make_archive(str(scratch / "real"), "tar", folder)
    for suffix in (".png", ".npz", ".json"):
        paths = [path.relative_to(folder).as_posix() for path in folder.rglob(f"*{suffix}")]
        in_tar, in_folder = ([File(s, p) for p in paths] for s in map(store_at, (tar, folder)))
        yield compare(
            f"read {repeats} real {suffix} files from a tar; from a folder",
            lambda files=in_tar: sum(len(file.read()) for file in files * repeats),
            lambda files=in_folder: sum(len(file.read()) for file in files * repeats),
            target=1 / 1.1,
            items=len(paths),
        )
    ours, peer = (ta.open(where).select(has=["image", "label"])[0] for where in (tar, folder))
    yield compare(
        "a real image and label from a tar; from a folder",
        lambda: (ours.image(), ours.label()),
        lambda: (peer.image(), peer.label()),
        target=1 / 1.1,
        rounds=21,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="the share of A2D2's names")
    parser.add_argument("--scratch", help="where the temporary files go")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        os.environ["A2D2_CACHE"] = f"{scratch}/cache"
        repeats = max(1, round(200 * options.size))
        rows = chain(
            reading(Path(scratch, "reads"), repeats),
            from_disk(Path(scratch, "disk"), 5 * repeats),
            opening(Path(scratch), options.size),
            image_folder(Path(scratch, "images"), 100 * repeats),
        )
        report("Opening and reading", rows)


if __name__ == "__main__":
    main()
