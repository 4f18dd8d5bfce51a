"""A2D2's files say some things twice. Reading uses one version; this compares the other with it."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from devkit.a2d2.boxes import box_order
from devkit.a2d2.lidar import NpzFields
from devkit.arrays import Floats
from devkit.errors import reading
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.limits import MAX_JSON_BYTES
from devkit.source import Discrepancy
from devkit.storage import File
from devkit.text import Finite, Vector, parse_json

_PIXELS, _METRES = 1.0, 0.02
_NEAREST_CORNER = 1.0  # what 2d_bbox holds for a box that reaches past the camera is not known


class _Repeats(msgspec.Struct):
    corners: list[Vector] | None = msgspec.field(name="3d_points", default=None)
    rectangle: tuple[Finite, Finite, Finite, Finite] | None = msgspec.field(
        name="2d_bbox", default=None
    )


_BOX_FILE: Any = dict[str, _Repeats] | tuple[()]


def audit_cloud(file: File, cloud: PointCloud, camera: Camera | None) -> Iterator[Discrepancy]:
    """The stored `row` and `col` against the points, projected by the undistorted `camera`."""
    if camera is None or not len(cloud):
        return
    with reading(file, "a lidar NPZ"):
        fields = NpzFields(file)
        if not fields.has("row", "col"):
            return
        valid = fields.read("valid").ravel() != 0 if fields.has("valid") else slice(None)
        count = len(cloud) if isinstance(valid, slice) else len(valid)
        stored = np.column_stack([fields.column(name, count) for name in ("col", "row")])[valid]
    errors = np.abs(camera.project(cloud).uv - stored).max(axis=1)
    if len(wrong := errors[~(errors <= _PIXELS)]):
        typical = np.median(np.where(np.isnan(wrong), np.inf, wrong))
        where = f"{typical:,.1f} px from" if np.isfinite(typical) else "nowhere near"
        yield Discrepancy(
            "calibration",
            f"{file}: {len(wrong):,} of {len(cloud):,} points project {where} their stored row "
            "and col. The calibration is not this recording's, or the points were changed",
        )


def audit_boxes(file: File, boxes: Sequence[Box], camera: Camera | None) -> Iterator[Discrepancy]:
    """The stored `3d_points` and `2d_bbox` against centre, size and rotation."""
    with reading(file, "3D boxes"):
        entries: dict[str, _Repeats] = parse_json(file.read(MAX_JSON_BYTES), _BOX_FILE) or {}
        for name, box in zip(box_order(entries), boxes, strict=True):
            if cause := _disagreement(entries[name], box, camera):
                yield Discrepancy("box", f"{file}: {name} ({box.category}) {cause}")


def _disagreement(stored: _Repeats, box: Box, camera: Camera | None) -> str | None:
    corners = box.corners
    if stored.corners is not None:
        if len(stored.corners) != len(corners):
            return f"has {len(stored.corners)} 3d_points, not 8"
        if (metres := _distance(np.array(stored.corners), corners)) > _METRES:
            return f"has 3d_points {metres:.2f} m from where its center, size and angle put them"
    if stored.rectangle and camera and corners[:, 0].min() >= _NEAREST_CORNER:
        uv = camera.project(corners).uv
        # Only the part inside the image counts, so a clipped rectangle agrees too.
        projected = np.clip([uv.min(axis=0), uv.max(axis=0)], 0, camera.size)
        given = np.clip(np.reshape(stored.rectangle, (2, 2)), 0, camera.size)
        # Sizes are rounded to centimetres, which is many pixels for a near box.
        allowed = _PIXELS + _METRES * camera.matrix[0, 0] / corners[:, 0].min()
        if (pixels := np.abs(projected - given).max()) > allowed:
            return f"has a 2d_bbox {pixels:,.1f} px from its projected corners"
    return None


def _distance(first: Floats, second: Floats) -> float:
    """How far a corner can be from the other set's nearest. Their order does not matter."""
    distances = np.linalg.norm(first[:, None] - second, axis=2)
    return float(max(distances.min(axis=0).max(), distances.min(axis=1).max()))
