"""What several formats need of a sample."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from devkit import images, splits
from devkit.arrays import Bools
from devkit.dataset import Dataset
from devkit.errors import reading
from devkit.limits import MAX_SPLIT_BYTES
from devkit.png import PNG_SIGNATURE, encode_png
from devkit.sample import Sample
from devkit.source import Source
from devkit.storage.folder import file_at
from tasnir_a2d2.jobs import Job

NO_SPLIT = "other"
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_EXIF_ORIENTATION = 0x0112


@dataclass(frozen=True)
class SplitJob(Job):
    """A format that sorts frames into splits."""

    scheme: str | None = None
    """`authors` (the default on A2D2), `xmuda` or a TOML file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheme not in splits.built_in_schemes() and self._scheme_digest:
            # A cluster's workers have other working folders.
            object.__setattr__(self, "scheme", str(Path(str(self.scheme)).expanduser().absolute()))

    def prepare(self, dataset: Dataset) -> Dataset:
        self.split_masks(dataset.source)  # a wrong scheme fails at once
        return in_key_order(super().prepare(dataset))

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "scheme": self._scheme_digest or self.scheme}

    def split_of(self, sample: Sample) -> str:
        masks = self.split_masks(sample.source)
        return next((name for name, mask in masks.items() if mask[sample.row]), NO_SPLIT)

    def split_masks(self, source: Source) -> dict[str, Bools]:
        key = "splits", self.scheme, self._scheme_digest
        return source.remember(key, lambda: splits.partition(source, self.scheme))

    @cached_property
    def _scheme_digest(self) -> str | None:
        return file_digest(self.scheme, MAX_SPLIT_BYTES)


def file_digest(path: str | Path | None, limit: int) -> str | None:
    """For settings, so that a run is not resumed with an edited file."""
    if path is None or not (file := Path(path).expanduser()).is_file():
        return None  # whatever reads the file says what is wrong
    return hashlib.sha256(file_at(file).read(limit)).hexdigest()[:16]


def as_text(cell: str) -> str:
    """Escape a CSV cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def in_key_order(dataset: Dataset) -> Dataset:
    """With each frame once."""
    return dataset[np.unique(dataset.rows, return_index=True)[1]]


def image_file(sample: Sample) -> tuple[str, bytes]:
    """`png` or `jpg`, and the file. It is the stored one wherever the pixels are unchanged."""
    stored = sample.encoded() or b""
    if stored.startswith(PNG_SIGNATURE) and images.decode_header(stored, sample.key).is_plain:
        return "png", stored
    if stored.startswith(_JPEG_SIGNATURE) and _is_upright(stored, sample.key):
        return "jpg", stored
    return "png", encode_png(sample.image())


def png_file(sample: Sample) -> bytes:
    ending, content = image_file(sample)
    return content if ending == "png" else encode_png(sample.image())


def _is_upright(jpeg: bytes, key: str) -> bool:
    """Loaders turn a JPEG as its Exif says, and it would then no longer fit its label."""
    with reading(key, "an image"), images.opened(jpeg, key) as image:
        return bool(image.getexif().get(_EXIF_ORIENTATION, 1) == 1)
