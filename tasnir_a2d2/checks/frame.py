"""Everything that can be checked within one frame. Each picture is decoded once."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from devkit.arrays import Array
from devkit.core.sample import Sample
from devkit.drive.times import NO_TIME
from devkit.errors import DataError, MissingError, UnknownClassError, if_present
from devkit.geometry.cloud import PointCloud
from tasnir_a2d2.checks.alignment import (
    AlignmentResult,
    Edges,
    judge,
    label_borders,
    raw_camera,
    strongest_edges,
)
from tasnir_a2d2.checks.distortion import Evidence
from tasnir_a2d2.checks.findings import Finding, Severity

T = TypeVar("T")
_LIDAR_LAG_S = 1.0  # a file spans 0.2 s around its image
_SUBJECTS = {"label": "The label", "nir": "NIR"}


@dataclass
class Inspection:
    key: str
    findings: list[Finding] = field(default_factory=list)
    alignment: dict[str, str] = field(default_factory=dict)
    timestamp_us: int = NO_TIME
    lacks_time: bool = False
    """Its JSON is absent, as opposed to unreadable."""
    distortion: Evidence | None = None

    def report(self, kind: str, severity: Severity, message: str) -> None:
        sentence = message if message.endswith((".", "?")) else f"{message}."
        finding = Finding(self.key, kind, severity, sentence)
        if finding not in self.findings:  # one broken file can stop several reads
            self.findings.append(finding)

    def attempt(self, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except DataError as error:
            kind = "unknown-class" if isinstance(error, UnknownClassError) else "broken"
            self.report(kind, "error", str(error))
        except MissingError as error:
            self.report("missing", "warning", str(error))
        return None


def inspect(sample: Sample, measured_rows: Container[int]) -> Inspection:
    """Check one frame. For `measured_rows`, also compare lidar edges with image edges."""
    found = Inspection(sample.key)
    time = found.attempt(lambda: sample.timestamp_us)
    found.timestamp_us = NO_TIME if time is None else time
    found.lacks_time = time is None and not found.findings
    image, cloud = _inspect_pictures(sample, found), _inspect_geometry(sample, found)
    is_measured = sample.row in measured_rows and not (cloud and cloud.missing)
    if is_measured and image is not None and cloud and (raw := raw_camera(sample)):
        forward = sample.transform_into("vehicle").rotation[0]
        found.distortion = Evidence.of(Edges.of(image), cloud, raw, forward)
    return found


def _inspect_pictures(sample: Sample, found: Inspection) -> Array | None:
    """Returns the image, if it can be read."""

    def read(modality: str) -> Array | None:
        return found.attempt(getattr(sample, modality)) if modality in sample.modalities else None

    image, label, nir, _ = map(read, ("image", "label", "nir", "instances"))
    if image is None or (label is None and nir is None):
        return image
    edges = Edges.of(image)
    if label is not None:
        _record(found, "label", judge(edges, label_borders(label, edges.step), raw_camera(sample)))
    if nir is not None and (mask := found.attempt(sample.nir_mask)) is not None:
        _record(found, "nir", judge(edges, strongest_edges(Edges.of(nir), mask)))
    return image


def _record(found: Inspection, modality: str, verdict: AlignmentResult) -> None:
    found.alignment[modality], subject = verdict.state, _SUBJECTS[modality]
    if verdict.state == "undecided":
        why = "they share too few edges. Is the frame dark, blurred or nearly empty?"
        found.report("undecided", "warning", f"{subject} cannot be compared with the image: {why}")
    elif verdict.state == "misaligned" and verdict.offset is None:
        why = "follows none of the image's edges. Is it another frame's, or mirrored?"
        found.report("misaligned", "error", f"{subject} {why}")
    elif verdict.state == "misaligned":
        cause = f", as if {verdict.cause}" if verdict.cause else ""
        where = f"lies about {verdict.offset:.0f} px off the image's edges"
        found.report("misaligned", "error", f"{subject} {where}{cause}")


def _inspect_geometry(sample: Sample, found: Inspection) -> PointCloud | None:
    """Returns the cloud, if it can be read."""
    has = sample.modalities
    cloud = found.attempt(sample.lidar) if "lidar" in has else None
    boxes = found.attempt(sample.stored_boxes) if "boxes" in has else None
    if cloud is not None:
        _inspect_cloud(cloud, found)
        if sample.is_packed and "label" in has:  # a pack may store them, and they may be damaged
            found.attempt(lambda: if_present(lambda: sample.point_labels(keep_hidden=True)))
    for discrepancy in found.attempt(lambda: sample.audit(cloud, boxes or [])) or ():
        severity: Severity = "warning" if discrepancy.kind == "copy" else "error"
        found.report(discrepancy.kind, severity, discrepancy.message)
    return cloud


def _inspect_cloud(cloud: PointCloud, found: Inspection) -> None:
    if cloud.missing:
        file, names = next(iter(cloud.missing.values())), ", ".join(cloud.missing)
        effect = "Its points can be used, but sweeps and exports that need these values fail"
        found.report("missing", "warning", f"{file} gives no {names}. {effect}")
    if not len(cloud):
        found.report("empty", "warning", "The lidar file holds no valid point")
    elif found.timestamp_us != NO_TIME and "timestamp_us" not in cloud.missing:
        lag = (np.median(cloud.timestamp_us) - found.timestamp_us) / 1e6
        if abs(lag) > _LIDAR_LAG_S:
            found.report("clock", "warning", f"The lidar's time is {lag:+,.1f} s from the image's")
