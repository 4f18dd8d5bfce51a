"""The checks within one frame, which run in worker processes. Each image is decoded once."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from devkit.arrays import Array
from devkit.core.sample import Sample
from devkit.drive.times import NO_TIME
from devkit.errors import DataError, MissingError, UnknownClassError
from devkit.geometry.cloud import NO_FILE, PointCloud
from tasnir_a2d2.checks.alignment import (
    AlignmentResult,
    Edges,
    judge_alignment,
    label_borders,
    raw_camera,
    strongest_edges,
)
from tasnir_a2d2.checks.distortion import DistortionEvidence
from tasnir_a2d2.checks.findings import Finding, Severity

T = TypeVar("T")
_MAX_LIDAR_LAG_S = 1.0  # a lidar file of A2D2 spans 0.2 s around its image
_SUBJECTS = {"label": "The label", "nir": "NIR"}


@dataclass
class FrameCheck:
    """The findings in one frame, and the values that the checks across frames need."""

    key: str
    findings: list[Finding] = field(default_factory=list)
    alignment: dict[str, str] = field(default_factory=dict)
    """The alignment state of `label` and of `nir`, where the frame has them."""
    timestamp_us: int = NO_TIME
    lacks_time: bool = False
    """Whether the frame's time is absent, as opposed to unreadable."""
    distortion: DistortionEvidence | None = None

    def report(self, kind: str, severity: Severity, message: str) -> None:
        """Add a finding, unless the frame has the same one already."""
        sentence = message if message.endswith((".", "?")) else f"{message}."
        finding = Finding(self.key, kind, severity, sentence)
        if finding not in self.findings:  # one broken file can stop several reads
            self.findings.append(finding)

    def attempt(self, read: Callable[[], T]) -> T | None:
        """Call `read`. If data is broken or missing, report that and return None."""
        try:
            return read()
        except DataError as error:
            kind = "unknown-class" if isinstance(error, UnknownClassError) else "broken"
            self.report(kind, "error", str(error))
        except MissingError as error:
            self.report("missing", "warning", str(error))
        return None


def check_frame(sample: Sample, measured_rows: Container[int]) -> FrameCheck:
    """Check one frame. If it is in `measured_rows`, also compare lidar edges with image edges."""
    found = FrameCheck(sample.key)
    time = found.attempt(lambda: sample.timestamp_us)
    found.timestamp_us = NO_TIME if time is None else time
    found.lacks_time = time is None and not found.findings
    image, cloud = _check_images(sample, found), _check_geometry(sample, found)
    is_measured = sample.row in measured_rows and not (cloud and cloud.missing)
    if is_measured and image is not None and cloud and (raw := raw_camera(sample)):
        forward = sample.transform_into("vehicle").rotation[0]
        found.distortion = DistortionEvidence.of(Edges.of(image), cloud, raw, forward)
    return found


def _check_images(sample: Sample, found: FrameCheck) -> Array | None:
    """Read all images and check their alignment. Return the colour image if it is readable."""

    def read(modality: str) -> Array | None:
        return found.attempt(getattr(sample, modality)) if modality in sample.modalities else None

    image, label, nir, _ = map(read, ("image", "label", "nir", "instances"))
    if image is None or (label is None and nir is None):
        return image
    edges = Edges.of(image)
    if label is not None:
        outline = label_borders(label, edges.step)
        _record_alignment(found, "label", judge_alignment(edges, outline, raw_camera(sample)))
    if nir is not None and (mask := found.attempt(sample.nir_mask)) is not None:
        outline = strongest_edges(Edges.of(nir), mask)
        _record_alignment(found, "nir", judge_alignment(edges, outline))
    return image


def _record_alignment(found: FrameCheck, modality: str, verdict: AlignmentResult) -> None:
    found.alignment[modality], subject = verdict.state, _SUBJECTS[modality]
    remedy = " For two separate cameras, run `a2d2 calibrate nir`." * (modality == "nir")
    if verdict.state == "undecided":
        why = "they share too few edges. Is the frame dark, blurred or nearly empty?" + remedy
        found.report("undecided", "warning", f"{subject} cannot be compared with the image: {why}")
    elif verdict.state == "misaligned" and verdict.offset is None:
        why = "follows none of the image's edges. Is it mirrored, or from another frame?"
        found.report("misaligned", "error", f"{subject} {why}{remedy}")
    elif verdict.state == "misaligned":
        cause = f", as if {verdict.cause}" if verdict.cause else ""
        where = f"lies about {verdict.offset:.0f} px off the image's edges"
        found.report("misaligned", "error", f"{subject} {where}{cause}.{remedy}")


def _check_geometry(sample: Sample, found: FrameCheck) -> PointCloud | None:
    """Check the lidar points and the boxes. Return the cloud if it is readable."""
    has = sample.modalities
    cloud = found.attempt(sample.lidar) if "lidar" in has else None
    boxes = found.attempt(sample.stored_boxes) if "boxes" in has else None
    if cloud is not None:
        _check_cloud(cloud, found)
    for discrepancy in found.attempt(lambda: sample.audit(cloud, boxes or [])) or ():
        severity: Severity = "warning" if discrepancy.kind == "copy" else "error"
        found.report(discrepancy.kind, severity, discrepancy.message)
    return cloud


def _check_cloud(cloud: PointCloud, found: FrameCheck) -> None:
    if lost := {name: file for name, file in cloud.missing.items() if file != NO_FILE}:
        file, names = next(iter(lost.values())), ", ".join(lost)
        effect = "Its points can be used, but sweeps and exports that need these values fail"
        found.report("missing", "warning", f"{file} gives no {names}. {effect}")
    if not len(cloud):
        found.report("empty", "warning", "The lidar file holds no valid point")
    elif found.timestamp_us != NO_TIME and "timestamp_us" not in cloud.missing:
        lag = (np.median(cloud.timestamp_us) - found.timestamp_us) / 1e6
        if abs(lag) > _MAX_LIDAR_LAG_S:
            found.report("clock", "warning", f"The lidar's time is {lag:+,.1f} s from the image's")
