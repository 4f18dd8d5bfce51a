"""A single image or a video as a data set, with or without a second file that holds its NIR."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO, Self

import cv2
from typing_extensions import override

from devkit.arrays import Array
from devkit.core.catalog import Catalog
from devkit.core.dataset import Dataset
from devkit.core.source import ALL_ROWS, Source
from devkit.datasets.image_folder.bands import one_band
from devkit.datasets.image_folder.layout import LAYOUT_FILE, NO_SPLIT, LayoutError, is_image
from devkit.datasets.image_folder.opening import find_contents
from devkit.datasets.image_folder.source import ImageFolder
from devkit.errors import DataError, RequestError
from devkit.formats.images import Size, is_same_shape
from devkit.lru import LruCache
from devkit.reporting import warn
from devkit.storage import Store
from devkit.storage.folder import file_at
from devkit.storage.locations import Location

_VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".mpg", ".mpeg"}
_RECENT_FRAMES = 8  # threads that read ahead ask for frames a little out of order


def is_video(location: Location) -> bool:
    """Check whether a location is a file with the extension of a video."""
    path = Path(location).expanduser()
    return path.suffix.lower() in _VIDEO_SUFFIXES and path.is_file()


def is_media(location: Location) -> bool:
    """Check whether a location is a single image or a video."""
    return is_video(location) or (is_image(str(location)) and Path(location).expanduser().is_file())


def open_media(image: Location, nir: Location | None = None) -> Dataset:
    """Open an image or a video, and a file of the same kind with the aligned NIR."""
    named = {"image": image} | ({} if nir is None else {"nir": nir})
    paths = {role: Path(path).expanduser().absolute() for role, path in named.items()}
    if nir is not None and not (is_media(nir) and is_video(nir) == is_video(image)):
        kind = "a video" if is_video(image) else "a PNG, JPEG or TIFF image"
        cause = f"must be {kind}, as {image} is" if paths["nir"].exists() else "does not exist"
        raise RequestError(f"The NIR file {nir} {cause}.")
    source = VideoSource(paths) if is_video(image) else _image_source(paths)
    source.roots = tuple(map(str, paths.values()))
    return Dataset.of(source)


def _image_source(paths: Mapping[str, Path]) -> Source:
    """Read the files as a folder of one frame, so that both give the same pixels."""
    store = _OneFrame(paths["image"], paths.get("nir"))
    try:
        return ImageFolder(store, find_contents(store, sorted([*store.files, LAYOUT_FILE]), None))
    except LayoutError as error:
        advice = "To state that, open a folder that holds the file"
        raise DataError(paths["image"], f"{error.cause}. {advice}") from None


@dataclass(frozen=True)
class _OneFrame(Store):
    """A store of one image and its NIR file, with a `dataset.toml` that pairs them."""

    image: Path
    nir: Path | None

    @override
    def __str__(self) -> str:
        return str(self.image.parent)

    @property
    def files(self) -> dict[str, Path]:
        nir = {f"nir/{self.image.stem}{self.nir.suffix}": self.nir} if self.nir else {}
        return {self.image.name: self.image, **nir}

    @property
    def _layout(self) -> bytes:
        patterns = {"image": f"{{id}}{self.image.suffix}"}
        patterns |= {"nir": f"nir/{{id}}{self.nir.suffix}"} if self.nir else {}
        return "".join(f"{role} = {json.dumps(text)}\n" for role, text in patterns.items()).encode()

    @override
    def walk(self) -> Iterator[tuple[str, list[str]]]:
        for folder, slash, name in (path.rpartition("/") for path in [*self.files, LAYOUT_FILE]):
            yield folder + slash, [name]

    @override
    def has(self, path: str) -> bool:
        return path == LAYOUT_FILE or path in self.files

    @override
    def open(self, path: str) -> BinaryIO:
        return BytesIO(self._layout) if path == LAYOUT_FILE else self.files[path].open("rb")

    @override
    def state(self, path: str) -> tuple[int, str]:
        return (len(self._layout), "") if path == LAYOUT_FILE else file_at(self.files[path]).state()

    @override
    def above(self, name: str) -> None:
        return None


class VideoSource(Source):
    """The frames of a video, with the keys `all/000000` and so on. They are best read in order."""

    kind = "video"

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._videos = {role: _Video.scanned(path) for role, path in paths.items()}
        image, nir = self._videos["image"], self._videos.get("nir")
        if nir and (nir.count != image.count or not is_same_shape(nir.size, image.size)):
            raise DataError(nir.path, f"has {nir}, but {image.path.name} has {image}. Align them")
        digits = max(6, len(str(image.count)))
        keys = (f"{NO_SPLIT}/{number:0{digits}}" for number in range(image.count))
        self.catalog, _ = Catalog.from_keys(dict.fromkeys(keys, paths))

    @override
    def size(self, row: int) -> Size:
        return self._videos["image"].size

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        video = self._videos[modality]
        rgb = cv2.cvtColor(video.frame(int(row))[band], cv2.COLOR_BGR2RGB)
        return one_band(rgb, file_at(video.path)) if modality == "nir" else rgb

    @override
    def stamp(self, row: int) -> str:
        return repr([file_at(video.path).state() for video in self._videos.values()])


def frame_rate(video: Location) -> float:
    """Read the frames per second that a video states."""
    return float(_capture(Path(video)).get(cv2.CAP_PROP_FPS))


def _capture(path: Path) -> cv2.VideoCapture:
    return cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)


class _Video:
    """A video that is decoded from its start, since seeking misses frames in many formats."""

    def __init__(self, path: Path, count: int, size: Size) -> None:
        self.path, self.count, self.size = path, count, size
        self._lock, self._recent = Lock(), LruCache[int, Array](_RECENT_FRAMES)
        self._reader, self._next = cv2.VideoCapture(), count

    @classmethod
    def scanned(cls, path: Path) -> Self:
        """Count the frames by decoding them, since the number in the header may be an estimate."""
        reader, count = _capture(path), 1
        is_readable, first = reader.read()
        if not is_readable:
            raise DataError(path, "cannot be read as a video")
        while reader.grab():
            count += 1
        if (stated := int(reader.get(cv2.CAP_PROP_FRAME_COUNT))) > count + _RECENT_FRAMES:
            warn(f"{path} ends after {count:,} of about {stated:,} frames. It may be cut short.")
        return cls(path, count, (first.shape[1], first.shape[0]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.count, self.size)

    def __str__(self) -> str:
        return f"{self.count:,} frames of {self.size[0]}x{self.size[1]}"

    def frame(self, number: int) -> Array:
        """Return a frame as (H, W, 3) BGR, which the caller must not change."""
        with self._lock:
            return self._recent.get(number, lambda: self._decode_up_to(number))

    def _decode_up_to(self, number: int) -> Array:
        if number < self._next:
            self._reader, self._next = _capture(self.path), 0
        while number - self._next >= _RECENT_FRAMES // 2:
            self._reader.grab()
            self._next += 1
        while self._next < number:
            passed, pixels = self._next, self._read()
            self._recent.get(passed, pixels.view)
        return self._read()

    def _read(self) -> Array:
        is_readable, pixels = self._reader.read()
        self._next += 1
        if not is_readable:
            raise DataError(self.path, f"is damaged at frame {self._next - 1:,}")
        return pixels
