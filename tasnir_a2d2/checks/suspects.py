"""The misalignments that A2D2's lenses are known to cause."""

from dataclasses import replace

import numpy as np

from devkit.arrays import Floats
from devkit.errors import if_present
from devkit.geometry.camera import Camera
from devkit.sample import Sample

_TIMES = ("once", "twice", *(f"{count} times" for count in range(3, 9)))
_OUTSIDE = -1e5


def raw_camera(sample: Sample) -> Camera | None:
    """The lens at the sample's crop and size, even if the sample is free of its distortion."""
    if (camera := if_present(lambda: sample.camera)) is None:
        return None
    raw = sample.source.rig.cameras[camera.name]
    window = camera.undistorted_matrix @ np.linalg.inv(raw.undistorted_matrix)
    return replace(camera, model=raw.model, matrix=window @ raw.matrix, distortion=raw.distortion)


def lens_suspects(camera: Camera, points: Floats, step: int) -> dict[str, Floats]:
    """Where the image shows a label's (N, 2) points if only one of the two was undistorted.

    Points count in pixels of `step` stored ones. Those that the lens loses are put outside.
    """
    pinhole, pixels = camera.undistorted(), (points + 0.5) * step - 0.5
    found = {"only the label was undistorted": camera.project(pinhole.unproject(pixels)).uv}
    for times in _TIMES:
        pixels = np.nan_to_num(pinhole.project(camera.unproject(pixels)).uv, nan=_OUTSIDE)
        found[f"the image was undistorted {times} and the label was not"] = pixels
    return {
        cause: (np.nan_to_num(uv, nan=_OUTSIDE).clip(_OUTSIDE, -_OUTSIDE) + 0.5) / step - 0.5
        for cause, uv in found.items()
    }
