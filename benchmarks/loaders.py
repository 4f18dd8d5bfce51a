"""A pack beside LitData and WebDataset, shuffled, through a DataLoader with two workers.

Each side gives whole frames as RGB and class ids. The peers store the image's PNG file, or a JPEG
of the pack's quality, and a PNG of the ids. They decode both with OpenCV.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

import tasnir_a2d2 as ta
from benchmarks.harness import Row, compare, real_data, report
from benchmarks.real_frames import compose

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
import litdata
import webdataset

FRAMES, FRAMES_PER_SHARD, QUALITY = 128, 32, 95
LOADER = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}


class PackFrames(torch.utils.data.Dataset):
    def __init__(self, frames: ta.Dataset) -> None:
        self.frames = frames

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.frames[index].image(), self.frames[index].label()


def decode(item: dict[str, bytes]) -> tuple[np.ndarray, np.ndarray]:
    image, label = (np.frombuffer(item[name], np.uint8) for name in ("image", "label"))
    return cv2.imdecode(image, cv2.IMREAD_COLOR_RGB), cv2.imdecode(label, cv2.IMREAD_UNCHANGED)


def litdata_loader(item: dict[str, bytes], folder: Path) -> DataLoader:
    cache = litdata.streaming.Cache(str(folder), chunk_size=FRAMES_PER_SHARD)
    for index in range(FRAMES):
        cache[index] = item
    cache.done()
    cache.merge()
    frames = litdata.StreamingDataset(str(folder), shuffle=True, transform=decode)
    return DataLoader(frames, **LOADER)


def webdataset_loader(item: dict[str, bytes], folder: Path) -> DataLoader:
    with webdataset.ShardWriter(
        f"{folder}/%d.tar", FRAMES_PER_SHARD, verbose=0, encoder=False
    ) as tars:
        for index in range(FRAMES):
            tars.write({"__key__": str(index), **item})
    shards = sorted(map(str, folder.iterdir()))
    frames = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(FRAMES_PER_SHARD)
    return DataLoader(frames.map(decode), **LOADER)


def epoch(loader: DataLoader) -> None:
    assert sum(len(images) for images, _ in loader) == FRAMES


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / FRAMES / 1e6


def rows(scratch: Path) -> Iterator[Row]:
    source = compose(real_data(), scratch / "source", FRAMES)
    for kind in "lidar", "label3D", "instance":
        for path in source.glob(f"*/{kind}/*/*"):
            path.unlink()
    first = (frames := ta.open(source))[0]
    label = cv2.imencode(".png", first.label())[1].tobytes()
    jpeg = cv2.imencode(".jpg", first.image()[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, QUALITY])[1]
    for name, image, quality in ("lossless", first.encoded(), None), ("JPEG", bytes(jpeg), QUALITY):
        pack = ta.convert(frames, scratch / name, to="hdf5", jpeg=quality).out
        ours = DataLoader(PackFrames(ta.open(pack)), shuffle=True, **LOADER)
        for peer, make in ("LitData", litdata_loader), ("WebDataset", webdataset_loader):
            (folder := scratch / f"{name}-{peer}").mkdir()
            theirs = make({"image": image, "label": label}, folder)
            yield compare(
                f"{name}, against {peer} ({megabytes(pack):.2f} and {megabytes(folder):.2f} MB)",
                lambda ours=ours: epoch(ours),
                lambda theirs=theirs: epoch(theirs),
                target=1 if quality else 2, rounds=2, items=FRAMES,
            )  # fmt: skip


if __name__ == "__main__":
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        report(f"{FRAMES} full-size frames in the page cache, for each frame", rows(Path(scratch)))
