"""The findings of `check`, and the report that holds them and is stored as JSON."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal

import msgspec

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.source import Stored
from devkit.errors import DataError, MissingError, RequestError, reading
from devkit.formats.text import parse_json
from devkit.storage.folder import file_at

Severity = Literal["error", "warning"]
Measured = Literal["raw", "undistorted", "undecided"]
CALIBRATION = "calibration"
_VERSION = 1
_MAX_SINGLE_WARNINGS = 20


@dataclass(frozen=True)
class Finding:
    """One problem that `check` found in a frame or a file."""

    key: str
    """The frame's key. For a shared problem, it is `<scene>/<camera>`, `<scene>/bus`, `calibration`
    or the path of a file.
    """
    kind: str
    """The kind of problem, such as `broken`, `missing` or `misaligned`."""
    severity: Severity
    """`error` if the frame is unfit for use, and otherwise `warning`."""
    message: str
    """A description of the problem, in full sentences."""

    def __str__(self) -> str:
        return f"{self.key}: {self.severity} [{self.kind}] {self.message}"


@dataclass(frozen=True)
class StoredImages:
    """The verdict on whether the images of one camera of a drive have lens distortion."""

    read_as: Stored
    """How the checked dataset read the images, by default or through `stored`."""
    measured: Measured
    """What the lidar edges show: `raw`, `undistorted` or `undecided`."""
    frames: int
    """The number of frames that were measured."""

    @property
    def is_misread(self) -> bool:
        """Whether the measurement contradicts how the images were read."""
        return self.measured not in (self.read_as, "undecided")

    @property
    def correction(self) -> str:
        """The option that reads the images as they were measured, for use in messages."""
        return f'--stored {self.measured} (stored="{self.measured}" in Python)'


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The result of `check`. Printing it shows the numbers of frames, errors and warnings."""

    findings: tuple[Finding, ...]
    """All errors and warnings, in the order of their keys."""
    frames: int = 0
    """The number of frames that were read."""
    alignment: dict[str, dict[str, int]] = field(default_factory=dict)
    """For `label` and `nir`, how many frames are `aligned`, `misaligned` and `undecided`."""
    notes: tuple[str, ...] = ()
    """Sentences that say how the files were read, and which were left out."""
    stored: dict[str, StoredImages] = field(default_factory=dict)
    """For each `<scene>/<camera>` of a drive, whether its images are raw or undistorted."""

    @property
    def errors(self) -> list[Finding]:
        """The findings whose severity is `error`."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def error_keys(self) -> list[str]:
        """The keys that have an error, each once, as `ds.select(exclude=...)` takes them."""
        return list(dict.fromkeys(finding.key for finding in self.errors))

    def usable_frames(self, dataset: Dataset) -> Dataset:
        """Leave the frames with errors out of a dataset.

        Args:
            dataset: The data that was checked, in any selection and view.

        Returns:
            The frames of `dataset` that have no error.

        Raises:
            RequestError: The dataset still reads raw images as undistorted, or the reverse.
        """
        usable = dataset.select(exclude=self.error_keys)
        for key, frames, read_as in drive_cameras(usable):
            if not (images := self.stored.get(key)) or not images.is_misread:
                continue
            # A pack may have been undistorted since, so a report of its source does not apply.
            if read_as == images.read_as and not frames[0].is_packed:
                raise RequestError(
                    f"The check found that the images of {key} are {images.measured}, but they "
                    f"are still read as {read_as}. Leaving frames out does not help: "
                    f"use {images.correction}."
                )
        return usable

    def __repr__(self) -> str:
        return f"<CheckReport of {self}>"

    def __str__(self) -> str:
        severities = Counter(finding.severity for finding in self.findings)
        errors, warnings = (counted(severities[name], name) for name in ("error", "warning"))
        return f"{counted(self.frames, 'frame')}: {errors}, {warnings}"

    def as_json(self) -> dict[str, Any]:
        """Convert the report into plain JSON values.

        Returns:
            The fields of the report and a `version`. `load` reads them back from a file.
        """
        return {"version": _VERSION, **msgspec.json.decode(msgspec.json.encode(self))}

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "CheckReport":
        """Read a report that `a2d2 check` saved with `-o`, or printed with `--json`.

        Args:
            path: The JSON file.

        Returns:
            The report.

        Raises:
            DataError: The file is unreadable, is not a report, or has an unknown version.
        """
        file = file_at(path)
        with reading(file, "a report of `a2d2 check --json`"):
            content = parse_json(file.read(), dict[str, Any])
            version = msgspec.convert(content.get("version", _VERSION), int, strict=False)
            if version != _VERSION:
                raise DataError(file, f"is a report of version {version}. Upgrade tasnir-a2d2")
            return msgspec.convert(content, cls, strict=False)


def frame_warnings(frames: Dataset, kind: str, what: str) -> Iterator[Finding]:
    """Yield a warning for each frame or, for more than 20 frames, one under the first key."""
    many = len(frames) > _MAX_SINGLE_WARNINGS
    others = f", like {len(frames) - 1:,} more up to {frames[-1].key}" if many else ""
    for sample in frames[:1] if many else frames:
        yield Finding(sample.key, kind, "warning", f"This frame {what}{others}.")


def drive_cameras(dataset: Dataset) -> Iterator[tuple[str, Dataset, Stored]]:
    """Yield each calibrated camera of each drive: its key, its frames and how they are read."""
    for scene in dataset.drives:
        drive = dataset.select(scene=scene, has="image")
        for frames in (drive.select(camera=name) for name in drive.cameras):
            with suppress(DataError, MissingError):  # other findings report these
                is_pinhole = frames[0].as_stored().camera.model == "pinhole"
                yield camera_key(frames[0]), frames, "undistorted" if is_pinhole else "raw"


def camera_key(sample: Sample) -> str:
    """Return `<scene>/<camera>`, which is the key of findings about a sample's whole camera."""
    return f"{sample.scene}/{sample.camera_name}"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or plural, such as `3 frames`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
