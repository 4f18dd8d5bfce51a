"""The public names of `devkit`, gathered here because lazy_loader takes only submodules."""

from devkit.core.dataset import Dataset
from devkit.core.drive import Drive
from devkit.core.sample import Sample
from devkit.core.simple_sources import FileSource
from devkit.core.source import Source
from devkit.core.taxonomy import IGNORE, Taxonomy, taxonomy
from devkit.datasets import open, register
from devkit.drive.bus import Bus, Signal
from devkit.drive.gps import Track
from devkit.drive.trajectory import Trajectory
from devkit.errors import DataError, Error, MissingError, RequestError, UndeterminedError
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera, Projection
from devkit.geometry.cloud import PointCloud
from devkit.geometry.homography import ground_homography, warp_nir
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform

__all__ = [
    "IGNORE",
    "Box",
    "Bus",
    "Camera",
    "DataError",
    "Dataset",
    "Drive",
    "Error",
    "FileSource",
    "MissingError",
    "PointCloud",
    "Projection",
    "RequestError",
    "Rig",
    "Sample",
    "Signal",
    "Source",
    "Taxonomy",
    "Track",
    "Trajectory",
    "Transform",
    "UndeterminedError",
    "ground_homography",
    "open",
    "register",
    "taxonomy",
    "warp_nir",
]
