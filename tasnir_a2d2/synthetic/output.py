"""The output folder of the synthetic writers, and the encoders of their files.

A writer never changes or deletes a file that it did not write.
"""

import json
import struct
import zlib
from dataclasses import dataclass
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from devkit.arrays import Array
from devkit.errors import MAX_JSON_BYTES, RequestError, reading
from devkit.storage.folder import file_at
from devkit.writing import write_file, writing

MARKER = "SYNTHETIC.txt"
TRUTH_FOLDER = "synthetic-truth"
Folder = str | PathLike[str]

_NOTICE = f"""SYNTHETIC DATA

tasnir-a2d2 computed everything here from an invented world. It copies the layout of a real data
set, but nothing in it was recorded, and scores on it say nothing about real data.
Ground truth, where there is more of it than the labels, is in {TRUTH_FOLDER}/.
"""


@dataclass(frozen=True)
class DatasetWriter:
    """A writer of one part of a synthetic folder: `drive`, `labelled` or `offroad`.

    It keeps a list of the files that it writes, so that a rerun can replace exactly those.
    """

    folder: Path
    part: str

    @classmethod
    def start(cls, folder: Folder, part: str, calibration: object = None) -> Self:
        """Mark a new, empty or synthetic folder as synthetic, and delete this part's old files."""
        output = cls(Path(folder).expanduser(), part)
        root, shared = output.folder, output.folder / "cams_lidars.json"
        with reading(root):
            has_other_data = root.exists() and not (root / MARKER).exists() and any(root.iterdir())
            has_earlier = calibration and shared.exists()
            earlier = file_at(shared).read(MAX_JSON_BYTES) if has_earlier else None
        if has_other_data:
            raise RequestError(f"{root} holds files that are not synthetic. Use an empty folder.")
        if earlier not in (None, json_bytes(calibration)):
            raise RequestError(f"{shared} is for another scale. Use that scale or a new folder.")
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            (root / MARKER).write_text(_NOTICE)
            (root / TRUTH_FOLDER).mkdir(exist_ok=True)
            output._remove_earlier_run()
        if calibration and not shared.exists():
            cls(root, "calibration").write(shared.name, json_bytes(calibration))
        return output

    @property
    def _file_list(self) -> Path:
        return self.folder / TRUTH_FOLDER / f"{self.part}-files.txt"

    def reserve(self, name: str) -> Path:
        """Add a new file to the list and return its path. An existing file is refused."""
        path = self.folder / name
        if path.exists():
            raise RequestError(f"{path} would be overwritten. Use an empty folder.")
        with writing(self._file_list), self._file_list.open("a", encoding="utf-8") as written:
            written.write(f"{name}\n")
        return path

    def write(self, name: str, content: bytes | memoryview) -> None:
        """Write a new file, given its path relative to the folder."""
        write_file(self.reserve(name), content)

    def _remove_earlier_run(self) -> None:
        listing = self._file_list
        names = file_at(listing).read().decode().splitlines() if listing.exists() else []
        for path in (self.folder / name for name in reversed(names)):  # the ground truth first
            if path.parent.resolve().is_relative_to(self.folder.resolve()):
                path.unlink(missing_ok=True)
        listing.write_text("")


def require_range(name: str, value: float, lowest: float, highest: float) -> None:
    """Raise a `RequestError` unless the argument called `name` is in lowest..highest."""
    if not lowest <= value <= highest:
        raise RequestError(f"{name} must be from {lowest:g} to {highest:g}, not {value}.")


def json_bytes(content: object) -> bytes:
    """Encode a value as indented JSON."""
    return json.dumps(content, indent=4).encode()


def npz_bytes(arrays: dict[str, Array], *, compress: bool) -> memoryview:
    """Encode named arrays as an NPZ file."""
    stream = BytesIO()
    (np.savez_compressed if compress else np.savez)(stream, **arrays)  # type: ignore[arg-type]
    return stream.getbuffer()


def png_bytes(pixels: Array, *, gamma: float | None = None) -> bytes:
    """Encode an RGB or grey image as PNG. `gamma` adds a gAMA chunk, and changes no pixel."""
    ordered = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    png = cv2.imencode(".png", ordered)[1].tobytes()
    if gamma is None:
        return png
    chunk, header_end = b"gAMA" + struct.pack(">I", round(gamma * 100_000)), 33
    return png[:header_end] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + png[header_end:]
