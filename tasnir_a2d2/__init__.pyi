from . import baselines, draw, synthetic
from .checks.findings import CheckReport, Finding
from .commands.benchmark import Benchmark, benchmark
from .commands.calibrate import (
    CalibrationResult,
    calibrate_cameras,
    calibrate_intrinsics,
    calibrate_lidars,
)
from .commands.check import check
from .commands.convert import convert
from .commands.demo import demo
from .commands.download import download
from .commands.evaluate import Evaluation, evaluate
from .commands.info import info
from .commands.map import DamagedMapError, MapResult, map
from .commands.predict import predict
from .commands.project import project
from .commands.stats import stats
from .commands.train import Trained, train
from .commands.visualize import visualize
from .data import (
    IGNORE,
    Box,
    Bus,
    Camera,
    DataError,
    Dataset,
    Drive,
    Error,
    FileSource,
    MissingError,
    PointCloud,
    Projection,
    RequestError,
    Rig,
    Sample,
    Signal,
    Source,
    Taxonomy,
    Track,
    Trajectory,
    Transform,
    UndeterminedError,
    ground_homography,
    open,
    register,
    taxonomy,
    warp_nir,
)
from .fetching import Download
from .jobs import FramesFailedError, Report

__all__ = [
    "IGNORE",
    "Benchmark",
    "Box",
    "Bus",
    "CalibrationResult",
    "Camera",
    "CheckReport",
    "DamagedMapError",
    "DataError",
    "Dataset",
    "Download",
    "Drive",
    "Error",
    "Evaluation",
    "FileSource",
    "Finding",
    "FramesFailedError",
    "MapResult",
    "MissingError",
    "PointCloud",
    "Projection",
    "Report",
    "RequestError",
    "Rig",
    "Sample",
    "Signal",
    "Source",
    "Taxonomy",
    "Track",
    "Trained",
    "Trajectory",
    "Transform",
    "UndeterminedError",
    "baselines",
    "benchmark",
    "calibrate_cameras",
    "calibrate_intrinsics",
    "calibrate_lidars",
    "check",
    "convert",
    "demo",
    "download",
    "draw",
    "evaluate",
    "ground_homography",
    "info",
    "map",
    "open",
    "predict",
    "project",
    "register",
    "stats",
    "synthetic",
    "taxonomy",
    "train",
    "visualize",
    "warp_nir",
]
