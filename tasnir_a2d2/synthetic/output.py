"""Writing files without ever touching one that is not ours."""

import json
import struct
import zlib
from dataclasses import dataclass
from io import BytesIO
from os import PathLike
from pathlib import Path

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
    """One part of a synthetic folder. It lists what it writes, so that a rerun can replace it."""

    folder: Path
    part: str

    @property
    def _list(self) -> Path:
        return self.folder / TRUTH_FOLDER / f"{self.part}-files.txt"

    def claim(self, name: str) -> Path:
        """Where a new file may be written."""
        path = self.folder / name
        if path.exists():
            raise RequestError(f"{path} is in the way of the synthetic data. Use an empty folder.")
        with writing(self._list), self._list.open("a", encoding="utf-8") as written:
            written.write(f"{name}\n")
        return path

    def write(self, name: str, content: bytes | memoryview) -> None:
        write_file(self.claim(name), content)

    def _remove_earlier_run(self) -> None:
        names = file_at(self._list).read().decode().splitlines() if self._list.exists() else []
        for path in (self.folder / name for name in reversed(names)):  # the truth goes first
            if path.parent.resolve().is_relative_to(self.folder.resolve()):
                path.unlink(missing_ok=True)
        self._list.write_text("")


def start(folder: Folder, part: str, calibration: object = None) -> DatasetWriter:
    """Mark a new, empty or synthetic folder, and clear it of an earlier run of this part."""
    output = DatasetWriter(Path(folder).expanduser(), part)
    root, shared = output.folder, output.folder / "cams_lidars.json"
    with reading(root):
        foreign = root.exists() and not (root / MARKER).exists() and any(root.iterdir())
        earlier = file_at(shared).read(MAX_JSON_BYTES) if calibration and shared.exists() else None
    if foreign:
        raise RequestError(f"{root} holds files that are not synthetic. Use an empty folder.")
    if earlier not in (None, json_bytes(calibration)):
        raise RequestError(f"{shared} is for another scale. Use that scale, or an empty folder.")
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        (root / MARKER).write_text(_NOTICE)
        (root / TRUTH_FOLDER).mkdir(exist_ok=True)
        output._remove_earlier_run()
    if calibration and not shared.exists():
        DatasetWriter(root, "calibration").write(shared.name, json_bytes(calibration))
    return output


def require_range(name: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise RequestError(f"{name} must be from {lowest:g} to {highest:g}, not {value}.")


def json_bytes(content: object) -> bytes:
    return json.dumps(content, indent=4).encode()


def npz_bytes(arrays: dict[str, Array], *, compress: bool) -> memoryview:
    stream = BytesIO()
    (np.savez_compressed if compress else np.savez)(stream, **arrays)  # type: ignore[arg-type]
    return stream.getbuffer()


def png_bytes(pixels: Array, *, gamma: float | None = None) -> bytes:
    """RGB or grey. A `gamma` chunk is only a tag: the pixels stay as they are."""
    ordered = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    png = cv2.imencode(".png", ordered)[1].tobytes()
    if gamma is None:
        return png
    chunk, header_end = b"gAMA" + struct.pack(">I", round(gamma * 100_000)), 33
    return png[:header_end] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + png[header_end:]
