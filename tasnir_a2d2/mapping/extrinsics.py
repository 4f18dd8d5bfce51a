"""Refining where the lidars and cameras sit, from a drive."""

from pathlib import Path

from devkit.dataset import Dataset
from devkit.drive import Drive
from devkit.mapping.cameras import refine_cameras
from devkit.mapping.lidars import refine_lidars, standing_cloud
from devkit.mapping.views import edge_views
from tasnir_a2d2.mapping.calibration import CalibrationResult, calibration_of, result_of
from tasnir_a2d2.mapping.comparisons import cameras_picture, lidars_picture
from tasnir_a2d2.mapping.results import as_drive, drive_settings, new_folder


def calibrate_lidars(data: Dataset | Drive, out: str | Path) -> CalibrationResult:
    """Register the lidars to each other at the longest stop in the data. front_center is fixed.

    `out` is a new folder for `cams_lidars.json`, a picture and a report.
    """
    drive = as_drive(data)
    base = calibration_of(drive)
    with new_folder(drive.dataset.source.roots, out) as folder:
        refinement = refine_lidars(cloud := standing_cloud(drive), base.rig)
        stop = {"stop_us": [int(cloud.timestamp_us.min()), int(cloud.timestamp_us.max())]}
        result = result_of(refinement, folder)
        result.save(base, lidars_picture(cloud, refinement), drive_settings(drive) | stop)
    return result


def calibrate_cameras(data: Dataset | Drive, out: str | Path) -> CalibrationResult:
    """Turn each camera until its image's edges meet the depth edges of the accumulated cloud.

    The vehicle must move, and the lidars be calibrated. `out` is as in `calibrate_lidars`.
    """
    drive = as_drive(data)
    base = calibration_of(drive)
    with new_folder(drive.dataset.source.roots, out) as folder:
        refinement = refine_cameras(views := edge_views(drive), base.rig)
        images = {"images": [view.key for view in views]}
        result = result_of(refinement, folder)
        result.save(base, cameras_picture(views, refinement), drive_settings(drive) | images)
    return result
