"""Export to the preprocessed layout of xMUDA, which its successors read too.

Each frame's points are first written to a file of their own. They are then streamed into the
pickle of their split, so that they are never all in memory.
"""

import json
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Bools, Floats
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import taxonomy
from devkit.datasets.a2d2.index import CALIBRATION_NAME
from devkit.errors import MissingError, RequestError, reading
from devkit.formats.images import Size
from devkit.geometry.camera import Camera
from tasnir_a2d2.export.shared import SplitJob, png_file, write_ids
from tasnir_a2d2.jobs import JobFrame, Output

_STORED, _MERGED = taxonomy("a2d2-55"), taxonomy("xmuda-10")
_POINT = np.dtype([("points", "<f4", 3), ("seg_labels", "u1"), ("points_img", "<f4", 2)])
_LOADER_SIZE = 480, 302
_PROTOCOL = 4  # the newest that Python 3.7, which xMUDA uses, can read


@dataclass(frozen=True)
class XmudaExport(SplitJob):
    """The job that writes the undistorted images, and a pickle of points for each split."""

    format = "xmuda"
    training_lists = ("train",)
    needs = "image", "label", "lidar"
    uses = *needs, "info"  # it names each point's lidar, whose position decides what is hidden
    losses = (
        "Images are undistorted, since the format knows only pinhole cameras.",
        "Points keep only their position, pixel and class, and must lie in the image.",
    )

    keep_hidden: bool = False
    """Whether to give points that are hidden from the camera the class of what hides them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "scheme", self.scheme or "xmuda")
        super().__post_init__()

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        notes = super().notes(dataset)
        size = _cameras(dataset)[dataset.cameras[0]].size
        if size[0] > _LOADER_SIZE[0] or size == _LOADER_SIZE:
            return notes
        return *notes, (
            "xMUDA's loader resizes images to 480x302 and refuses to enlarge them. Give it "
            f"resize={size}."
        )

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        if (stored := dataset.stored_taxonomy).names != _STORED.names:
            raise RequestError(
                f"xMUDA's loader needs A2D2's 55 label colours, but this data has {stored.name}."
            )
        if dataset.view.chosen and dataset.taxonomy not in (_STORED, _MERGED):
            raise RequestError("xMUDA's loader merges the classes itself. Leave out --taxonomy.")
        # The manifest names the classes that a network predicts, which `evaluate` needs.
        return super().prepare(dataset).undistorted().relabeled(_MERGED)

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        sample = sample.cached()  # the labels need the points too
        cloud, camera = sample.lidar(), sample.camera
        uv = camera.project(cloud).uv
        if not (kept := _are_inside(uv, camera.size)).any():  # the loader would crash
            raise MissingError(f"{sample.key} has no lidar point in its image.")
        labels = sample.as_stored().point_labels(keep_hidden=self.keep_hidden)
        points = np.empty(np.count_nonzero(kept), _POINT)
        points["points"] = cloud.xyz[kept]
        points["seg_labels"] = np.minimum(labels[kept], len(_STORED))
        last = np.nextafter(np.array(camera.size, np.float32), 0)
        points["points_img"] = uv[kept].clip(0, last)[:, ::-1]
        output.write(_part_file(index), points.tobytes())
        output.write(_a2d2_path(sample, "camera", "png"), png_file(sample))

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        splits, members, ids = self.lists_of(dataset), defaultdict[str, list[int]](list), []
        for index, (split, frame) in enumerate(zip(splits, frames, strict=True)):
            ids.append(str(len(members[split])))
            members[split] += [index] * frame.written
        for split, indices in members.items():
            with output.file(f"preprocess/{split}.pkl") as path:
                _dump_list(_entries(dataset, indices, output.root), path)
        write_ids(output, frames, ids, splits)
        colors = ("#" + bytes(color).hex() for color in _STORED.colors)
        classes = dict(zip(colors, _STORED.names, strict=True))
        output.write("class_list.json", json.dumps(classes, indent=1) + "\n")
        output.write(CALIBRATION_NAME, json.dumps(_calibration(dataset), indent=1) + "\n")
        return []


def kept_points(sample: Sample) -> Bools:
    """Return the (N,) mask of the points of `lidar()` that an export in this view holds."""
    camera = sample.undistorted().camera
    return _are_inside(camera.project(sample.lidar()).uv, camera.size)


def _are_inside(uv: Floats, size: Size) -> Bools:
    """Find the points that xMUDA's truncation puts on a pixel. These are all that A2D2 stores."""
    return np.asarray(((uv > -1) & (uv < size)).all(axis=1))


def _part_file(index: int) -> str:
    return f"preprocess/by_frame/{index:06}.bin"


def _a2d2_path(sample: Sample, kind: str, extension: str) -> str:
    """Return the path that A2D2 gives a frame's file."""
    stamp, tag = (str(name).replace("_", "") for name in (sample.scene, sample.camera_name))
    name = f"{stamp}_{kind}_{tag}_{sample.frame_number:09}.{extension}"
    return f"{sample.scene}/{kind}/cam_{sample.camera_name}/{name}"


def _entries(dataset: Dataset, indices: Iterable[int], root: Path) -> Iterator[dict[str, object]]:
    for index in indices:
        with reading(path := root / _part_file(index), "points; delete it and run again"):
            points = np.fromfile(path, _POINT)
        yield {
            **{name: points[name] for name in _POINT.names or ()},
            "lidar_path": _a2d2_path(dataset[index], "lidar", "npz"),
            "camera_path": _a2d2_path(dataset[index], "camera", "png"),
        }


class _PortablePickler(pickle.Pickler):
    """A pickler of arrays that NumPy 1 and 2 both load, and of iterators, which load as lists."""

    @override
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray):  # NumPy 2's own way names numpy._core
            return np.ndarray, (obj.shape, obj.dtype.str, bytearray(obj.tobytes()))
        return (list, (), None, obj) if isinstance(obj, Iterator) else NotImplemented


def _dump_list(items: Iterator[object], path: Path) -> None:
    with path.open("wb") as file:
        pickler = _PortablePickler(file, _PROTOCOL)
        pickler.fast = True  # it would otherwise keep every item, to find repeated ones
        pickler.dump(items)


def _cameras(dataset: Dataset) -> dict[str, Camera]:
    """Return the camera of each name's images. A pack's may be cropped, unlike those of its rig."""
    return {name: dataset.select(camera=name)[0].camera for name in dataset.cameras}


def _calibration(dataset: Dataset) -> dict[str, object]:
    """Describe the exported images in A2D2's format, so their lenses have no distortion."""

    def view(pose: Array) -> dict[str, object]:
        x, y, _, origin = pose[:3].T.tolist()
        return {"view": {"origin": origin, "x-axis": x, "y-axis": y}}

    rig, cameras = dataset.rig, {}
    for name, camera in _cameras(dataset).items():
        cameras[name] = view(rig.transform(target="vehicle", source=camera.frame).matrix) | {
            "Lens": "Telecam",
            "Resolution": camera.size,
            "CamMatrix": camera.matrix.tolist(),
            "CamMatrixOriginal": camera.matrix.tolist(),
            "Distortion": [camera.distortion.tolist()],
        }
    lidars = {name: view(rig.mounts[f"lidar/{name}"].matrix) for name in rig.lidars}
    return {"vehicle": view(np.eye(4)), "cameras": cameras, "lidars": lidars}
