"""A devkit for the A2D2 and TAS-NIR driving data sets. Start with `open`.

Names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tasnir_a2d2.lazy import loaders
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
    from devkit.visnir.registration import ground_homography as ground_homography
    from devkit.visnir.registration import warp_nir as warp_nir
    from tasnir_a2d2.checks.findings import CheckReport as CheckReport
    from tasnir_a2d2.checks.findings import Finding as Finding
    from tasnir_a2d2.checks.run import check as check
    from tasnir_a2d2.draw.visualize import visualize as visualize
    from tasnir_a2d2.export import convert as convert
    from tasnir_a2d2.export.projections import project as project
    from tasnir_a2d2.fetching import download as download
    from tasnir_a2d2.fetching.plan import Download as Download
    from tasnir_a2d2.jobs import FramesFailedError as FramesFailedError
    from tasnir_a2d2.jobs import Report as Report
    from tasnir_a2d2.learning.benchmark import benchmark as benchmark
    from tasnir_a2d2.learning.benchmark.outcome import Benchmark as Benchmark
    from tasnir_a2d2.learning.evaluate import Evaluation as Evaluation
    from tasnir_a2d2.learning.evaluate import evaluate as evaluate
    from tasnir_a2d2.learning.predict import predict as predict
    from tasnir_a2d2.learning.train import Trained as Trained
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

    from . import baselines as baselines
    from . import draw as draw
    from . import synthetic as synthetic

_LOADERS = loaders(__file__)
_SUBMODULES = ("baselines", "draw", "synthetic")

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _LOADERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = _LOADERS[name]()
        return globals()[name]


def __dir__() -> list[str]:
    return sorted([*_LOADERS, *_SUBMODULES])
