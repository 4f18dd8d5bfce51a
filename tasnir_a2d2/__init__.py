"""A devkit for the A2D2 and TAS-NIR driving data sets. Start with `open`.

Names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tasnir_a2d2.progress import progress_bar
from tasnir_a2d2.shadowing import require_ours

require_ours("devkit")
import_module("devkit.progress").show_with(progress_bar)
import_module("devkit.display").show_with(
    lambda value: import_module("tasnir_a2d2.draw.notebook").bundle(value)
)

if TYPE_CHECKING:
    from devkit.dataset import Dataset as Dataset
    from devkit.drive import Bus as Bus
    from devkit.drive import Drive as Drive
    from devkit.drive import Signal as Signal
    from devkit.drive import Track as Track
    from devkit.drive import Trajectory as Trajectory
    from devkit.errors import DataError as DataError
    from devkit.errors import Error as Error
    from devkit.errors import MissingError as MissingError
    from devkit.errors import RequestError as RequestError
    from devkit.geometry.box import Box as Box
    from devkit.geometry.camera import Camera as Camera
    from devkit.geometry.camera import Projection as Projection
    from devkit.geometry.cloud import PointCloud as PointCloud
    from devkit.geometry.rig import Rig as Rig
    from devkit.geometry.transform import Transform as Transform
    from devkit.mapping.refinement import UndeterminedError as UndeterminedError
    from devkit.opening import open as open
    from devkit.sample import Sample as Sample
    from devkit.taxonomy import IGNORE as IGNORE
    from devkit.taxonomy import Taxonomy as Taxonomy
    from devkit.taxonomy import taxonomy as taxonomy
    from tasnir_a2d2.checks.findings import CheckReport as CheckReport
    from tasnir_a2d2.checks.findings import Finding as Finding
    from tasnir_a2d2.checks.run import check as check
    from devkit.visnir.registration import ground_homography as ground_homography
    from devkit.visnir.registration import warp_nir as warp_nir
    from tasnir_a2d2.draw.visualize import visualize as visualize
    from tasnir_a2d2.export import convert as convert
    from tasnir_a2d2.export.projections import project as project
    from tasnir_a2d2.fetching import download as download
    from tasnir_a2d2.jobs import FramesFailedError as FramesFailedError
    from tasnir_a2d2.jobs import Report as Report
    from tasnir_a2d2.learning.benchmark import benchmark as benchmark
    from tasnir_a2d2.learning.evaluate import evaluate as evaluate
    from tasnir_a2d2.learning.predict import predict as predict
    from tasnir_a2d2.learning.train import train as train
    from tasnir_a2d2.mapping.calibration import CalibrationResult as CalibrationResult
    from tasnir_a2d2.mapping.extrinsics import calibrate_cameras as calibrate_cameras
    from tasnir_a2d2.mapping.extrinsics import calibrate_lidars as calibrate_lidars
    from tasnir_a2d2.mapping.intrinsics import calibrate_intrinsics as calibrate_intrinsics
    from tasnir_a2d2.mapping.maps import DamagedMapError as DamagedMapError
    from tasnir_a2d2.mapping.maps import MapResult as MapResult
    from tasnir_a2d2.mapping.maps import map as map
    from tasnir_a2d2.showcase import demo as demo
    from tasnir_a2d2.statistics.run import stats as stats
    from tasnir_a2d2.summary import info as info

_NAMES = {
    "devkit.dataset": ["Dataset"],
    "devkit.drive": ["Bus", "Drive", "Signal", "Track", "Trajectory"],
    "devkit.errors": ["DataError", "Error", "MissingError", "RequestError"],
    "devkit.geometry.box": ["Box"],
    "devkit.geometry.camera": ["Camera", "Projection"],
    "devkit.geometry.cloud": ["PointCloud"],
    "devkit.geometry.rig": ["Rig"],
    "devkit.geometry.transform": ["Transform"],
    "devkit.mapping.refinement": ["UndeterminedError"],
    "devkit.opening": ["open"],
    "devkit.sample": ["Sample"],
    "devkit.taxonomy": ["IGNORE", "Taxonomy", "taxonomy"],
    "tasnir_a2d2.checks.findings": ["CheckReport", "Finding"],
    "tasnir_a2d2.checks.run": ["check"],
    "devkit.visnir.registration": ["ground_homography", "warp_nir"],
    "tasnir_a2d2.draw.visualize": ["visualize"],
    "tasnir_a2d2.export": ["convert"],
    "tasnir_a2d2.export.projections": ["project"],
    "tasnir_a2d2.fetching": ["download"],
    "tasnir_a2d2.jobs": ["FramesFailedError", "Report"],
    "tasnir_a2d2.learning.benchmark": ["benchmark"],
    "tasnir_a2d2.learning.evaluate": ["evaluate"],
    "tasnir_a2d2.learning.predict": ["predict"],
    "tasnir_a2d2.learning.train": ["train"],
    "tasnir_a2d2.mapping.calibration": ["CalibrationResult"],
    "tasnir_a2d2.mapping.extrinsics": ["calibrate_cameras", "calibrate_lidars"],
    "tasnir_a2d2.mapping.intrinsics": ["calibrate_intrinsics"],
    "tasnir_a2d2.mapping.maps": ["DamagedMapError", "MapResult", "map"],
    "tasnir_a2d2.showcase": ["demo"],
    "tasnir_a2d2.statistics.run": ["stats"],
    "tasnir_a2d2.summary": ["info"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_SUBMODULES = ("baselines", "draw", "synthetic")

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES])
