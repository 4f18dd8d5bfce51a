"""What a check found, and the JSON in which it is kept."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal

import msgspec

from devkit.core.dataset import Dataset
from devkit.core.source import Stored
from devkit.errors import DataError, reading
from devkit.formats.text import parse_json
from devkit.storage.folder import file_at

Severity = Literal["error", "warning"]
Measured = Literal["raw", "undistorted", "undecided"]
CALIBRATION = "calibration"
_VERSION = 1
_NAMED_ONE_BY_ONE = 20


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a frame or a file."""

    key: str
    """The frame; for what frames share, `<scene>/<camera>`, `<scene>/bus`, `calibration` or
    the path of a file."""
    kind: str
    severity: Severity
    """An error makes the frame unfit for use. A warning is worth knowing."""
    message: str

    def __str__(self) -> str:
        return f"{self.key}: {self.severity} [{self.kind}] {self.message}"


@dataclass(frozen=True)
class StoredImages:
    """Whether the images of one camera of a drive have lens distortion."""

    read_as: Stored
    """What the check's dataset took them for, by default or through `stored`."""
    measured: Measured
    frames: int
    """How many were measured."""

    @property
    def is_misread(self) -> bool:
        return self.measured not in (self.read_as, "undecided")


@dataclass(frozen=True, repr=False)
class CheckReport:
    """All that `check` found."""

    findings: tuple[Finding, ...]
    """In the order of the frames."""
    frames: int = 0
    """How many were read."""
    alignment: dict[str, dict[str, int]] = field(default_factory=dict)
    """For `label` and `nir`, how many frames are `aligned`, `misaligned` and `undecided`."""
    notes: tuple[str, ...] = ()
    """How the files were read, and which were left out."""
    stored: dict[str, StoredImages] = field(default_factory=dict)
    """By `<scene>/<camera>`, whether a drive's images are raw or undistorted."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def error_keys(self) -> list[str]:
        """For `ds.select(exclude=...)`."""
        return list(dict.fromkeys(finding.key for finding in self.errors))

    def usable_frames(self, dataset: Dataset) -> Dataset:
        """Leave the frames with errors out of a dataset.

        Raises:
            RequestError: The dataset still reads images in a way that the check found wrong.
        """
        from tasnir_a2d2.checks.distortion import require_right_reading

        usable = dataset.select(exclude=self.error_keys)
        require_right_reading(usable, self.stored)
        return usable

    def __repr__(self) -> str:
        return f"<CheckReport of {self}>"

    def __str__(self) -> str:
        severities = Counter(finding.severity for finding in self.findings)
        errors, warnings = (counted(severities[name], name) for name in ("error", "warning"))
        return f"{counted(self.frames, 'frame')}: {errors}, {warnings}"

    def as_json(self) -> dict[str, Any]:
        """Plain JSON values, which `load` reads back from a file."""
        return {"version": _VERSION, **msgspec.json.decode(msgspec.json.encode(self))}

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "CheckReport":
        """Read what `a2d2 check --json` printed."""
        file = file_at(path)
        with reading(file, "a report of `a2d2 check --json`"):
            content = parse_json(file.read(), dict[str, Any])
            version = msgspec.convert(content.get("version", _VERSION), int, strict=False)
            if version != _VERSION:
                raise DataError(file, f"is a report of version {version}. Upgrade tasnir-a2d2")
            return msgspec.convert(content, cls, strict=False)


def warn_of_frames(frames: Dataset, kind: str, what: str) -> Iterator[Finding]:
    """Yield one warning for each frame, or for many frames one under the first key."""
    many = len(frames) > _NAMED_ONE_BY_ONE
    others = f", like {len(frames) - 1:,} more up to {frames[-1].key}" if many else ""
    for sample in frames[:1] if many else frames:
        yield Finding(sample.key, kind, "warning", f"This frame {what}{others}.")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
