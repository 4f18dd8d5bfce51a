"""The files that other tools write: which task they show, and which frame each belongs to."""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from typing_extensions import override

from baselines.prediction_files import OUTPUT_FILES, REPORT_FILE, PredictionFolder
from devkit.arrays import Array
from devkit.core.dataset import Dataset
from devkit.errors import MAX_RESULTS_BYTES, DataError, MissingError, RequestError, reading
from devkit.formats import images
from devkit.formats.npz import read_npy
from devkit.formats.text import decode_text
from devkit.storage import File
from devkit.storage.accounting import is_not_data
from devkit.storage.folder import file_at
from tasnir_a2d2.scoring.exports import TASKS_OF_FORMAT, ExportRecord

DETECTION_2D = "boxes2d", "instances"
SUFFIXES = {
    "masks": (".png", ".npy"),
    "points": (".label", ".npy"),
    "depth": (".png", ".npy"),
    "boxes": (".txt",),
    "boxes2d": (".txt",),
    "instances": (".txt",),
}
"""The endings of each task's files, where each frame has one."""
_ID_IN_PATH = {
    "kitti": r"/(\d{6,})\.txt",
    "semantic-kitti": r"/(\d+/)predictions/(\d+)\.label",
    "cityscapes": r"/([^/_]+_\d{6}_\d{6})[^/]*(?<!_color)\.png",
    "yolo": r"/([^/]+)\.txt",
    "coco": r"/(\d{6,}-[^/]+)\.txt",
}
_ONE_FILE = {"coco": "*.json", "yolo": "*.json", "xmuda": "*.npy"}
_PROBED_FILES = 20


def files_by_key(
    folder: PredictionFolder,
    frames: Dataset,
    suffix: str,
    export: ExportRecord | None,
    *,
    lenient: bool = False,
) -> dict[str, list[str]]:
    """List the paths of the files that are named after a frame's key, or after its exported id.

    Returns:
        The paths by key, for the frames that have any. Exported frames need not be selected.

    Raises:
        DataError: A file has an id that the export lacks.
    """
    found: dict[str, list[str]] = defaultdict(list)
    if export and (pattern := _ID_IN_PATH.get(export.format)):
        id_in = re.compile(pattern + "$", re.IGNORECASE)
        for path in folder.ending_in(suffix):
            if is_not_data(path) or not (match := id_in.search(file := f"{folder.store}/{path}")):
                continue
            if key := export.key_of(frame_id := "".join(match.groups())):
                found[key].append(path)
            elif export.format != "yolo" or "-" in frame_id:  # not such a file as classes.txt
                raise DataError(file, _not_exported(frame_id, export))
    if found or not folder.ending_in(suffix):
        return dict(found)
    named = folder.candidates(frames, suffix, lenient=lenient)
    return {key: paths for key, paths in named.items() if paths}


def _not_exported(frame_id: str, export: ExportRecord) -> str:
    return (
        f"is for the frame {frame_id}, which {export.root} does not have. Is it a result for "
        "another export?"
    )


def frame_files(
    folder: PredictionFolder, frames: Dataset, task: str | None, export: ExportRecord | None
) -> tuple[str, str, dict[str, list[str]]]:
    """Find the files of a folder that belong to frames, and the task that they show.

    Args:
        folder: The folder.
        frames: The frames whose files are looked for.
        task: The task, or None if the files must show it.
        export: The export that the files may be named after.

    Returns:
        The task, the files' suffix, and `files_by_key`.

    Raises:
        MissingError: No file belongs to a frame.
        RequestError: The files leave the task open.
    """
    tasks = (task,) if task else TASKS_OF_FORMAT.get(export.format if export else "", (*SUFFIXES,))
    readings = []
    for suffix in dict.fromkeys(suffix for name in tasks for suffix in SUFFIXES[name]):
        if found := files_by_key(folder, frames, suffix, export, lenient=True):
            files = (File(folder.store, paths[0]) for paths in found.values())
            shown = tasks[0] if len(tasks) == 1 else _task_shown(files, suffix, export)
            if shown == "masks" and suffix == ".png":  # other files beside masks are no rival
                return shown, suffix, found
            readings.append((shown, suffix, found))
    if len({name for name, _, _ in readings}) > 1:
        kinds = " and ".join(f"{name} ({suffix})" for name, suffix, _ in readings)
        raise RequestError(f"{folder.root} holds {kinds}. Choose one with --task.")
    if len(readings) > 1:
        kinds = " and ".join(suffix for _, suffix, _ in readings)
        raise RequestError(f"{folder.root} holds {readings[0][0]} as {kinds}. Keep one kind in it.")
    if not readings and _is_empty_yolo_run(folder, tasks):
        return tasks[0] if task else _task_of_empty_files(export, folder.root), ".txt", {}
    if not readings:
        example = f" It has files such as {folder.paths[0]}." if folder.paths else ""
        remedy = " If they are named as in an export, name that with --export."
        if export:
            remedy = f" Are they results for another export than this {export.format} one?"
        raise MissingError(
            f"{folder.root} has no prediction for any frame, such as {frames[0].key}"
            f"{SUFFIXES[tasks[0]][0]}.{example}{remedy * bool(example)}"
        )
    return readings[0]


def _is_empty_yolo_run(folder: PredictionFolder, tasks: tuple[str, ...]) -> bool:
    """Recognise the empty `labels` folder that Ultralytics leaves if it detects nothing."""
    has_labels = folder.root.name == "labels" or (folder.root / "labels").is_dir()
    return has_labels and {*tasks} <= {*DETECTION_2D} and not folder.ending_in(".txt")


def _task_shown(files: Iterator[File], suffix: str, export: ExportRecord | None) -> str:
    """Tell the task from the content of the first files."""
    if suffix == ".label":
        return "points"
    if suffix == ".npy":
        array = read_npy(next(files)).squeeze()
        return "points" if array.ndim < 2 else "depth" if array.dtype.kind == "f" else "masks"
    if suffix == ".png":  # some tools save class ids in 16 bits
        for file, _ in zip(files, range(_PROBED_FILES), strict=False):
            if images.read_header(file).dtype != np.uint16:
                break
            if images.read(file).max() > 255:
                return "depth"
        return "masks"
    for file in files:
        with reading(file, "text"):
            if lines := decode_text(file.read()).strip().splitlines():
                words = lines[0].split()
                return "boxes" if words[0][0].isalpha() else _yolo_task(len(words))
    return _task_of_empty_files(export, file)


def _task_of_empty_files(export: ExportRecord | None, where: object) -> str:
    if export and export.format in ("coco", "yolo"):
        return "instances" if export.settings.get("segment") else "boxes2d"
    raise RequestError(f"{where} and the other files are empty. Name their task with --task.")


def _yolo_task(columns: int) -> str:
    return "instances" if columns > 6 else "boxes2d"


class CocoResult(msgspec.Struct, gc=False):
    """One entry of COCO's results."""

    image_id: int | str
    category_id: int
    score: float | None = None
    bbox: tuple[float, ...] | None = None
    segmentation: dict[str, Any] | list[list[float]] | None = None


def results_file(path: Path, export: ExportRecord | None) -> Path | None:
    """Return the one file that holds all predictions, if `path` names or contains one."""
    if not path.is_dir():
        if not path.exists():
            raise RequestError(f"{path} does not exist.")
        if path.suffix.lower() not in (".json", ".npy"):
            raise RequestError(
                f"{path} is one file of a frame. Name the folder that holds them all."
            )
        return path
    if export is None or export.format not in _ONE_FILE:
        return None
    others = {"manifest.json", *OUTPUT_FILES * (path / REPORT_FILE).exists()}
    named = (file for file in path.glob(_ONE_FILE[export.format]) if file.name not in others)
    found = sorted(file for file in named if not is_not_data(file.name))
    if export.format == "xmuda":  # other NPY files are each for one frame
        lists = {frame.list for frame in export.frames}
        found = [file for file in found if file.stem in lists]
    if len(found) > 1:
        raise RequestError(f"{path} holds {found[0].name} and {found[1].name}. Name one file.")
    return next(iter(found), None)


def coco_results(
    path: Path, frames: Dataset, export: ExportRecord | None
) -> dict[str, list[CocoResult]]:
    """Read COCO's results, whose `image_id` is an export's id or a frame's key.

    Returns:
        The entries by key, for the frames that have any.

    Raises:
        RequestError: The export is one for lidar.
        DataError: The file is invalid, or names an unknown image.
    """
    if export and export.format in ("kitti", "xmuda"):  # their ids are numbers too
        raise RequestError(f"{path} holds COCO's results, but {export.root} is no export for them.")
    with reading(path):
        content = decode_text(file_at(path).read(MAX_RESULTS_BYTES))
        try:
            results = msgspec.json.decode(content, type=list[CocoResult], strict=False)
        except msgspec.DecodeError as error:
            if re.search(r"\b(NaN|Infinity)\b", content):  # Python's json writes these
                raise DataError(path, "has a number that is NaN or infinite") from None
            raise DataError(path, f"is not a list of COCO's results: {error}") from None
    known, by_key = {*frames.whole().keys()}, defaultdict[str, list[CocoResult]](list)
    for image, entries in groupby(results, lambda result: str(result.image_id)):
        if not (key := (export and export.key_of(image)) or (image in known and image)):
            cause = f"has the image_id {image}, which is no frame's key. Name its --export"
            raise DataError(path, _not_exported(image, export) if export else cause)
        by_key[key] += entries
    return dict(by_key)


def xmuda_results(path: Path, export: ExportRecord | None, branch: str) -> dict[str, Array]:
    """Read the pseudo-labels that xMUDA saves for one split, under that split's name.

    Args:
        path: The NPY file.
        export: The xMUDA export.
        branch: `2d`, `3d` or `ensemble`.

    Returns:
        The class ids of each frame's exported points, by key.

    Raises:
        RequestError: The export is not named.
        DataError: The file is invalid, or does not have the frames of one split.
    """
    if export is None or export.format != "xmuda":
        raise RequestError(
            f"{path} is one NumPy file. Name a folder with one for each frame or, for xMUDA's "
            "pseudo-labels, name its export with --export."
        )
    with reading(path, "xMUDA's pseudo-labels"):
        stream = BytesIO(file_at(path).read(MAX_RESULTS_BYTES))
        npy.read_magic(stream)
        npy.read_array_header_1_0(stream)
        entries = _ArrayUnpickler(stream).load()
        labels = [entry.get(f"pseudo_label_{branch}") for entry in entries]
    if any(ids is None for ids in labels):
        raise DataError(path, f"has no pseudo_label_{branch}. Choose another --branch")
    lists = defaultdict(list)
    for frame in export.frames:
        lists[frame.list].append(frame.key)
    fitting = [name for name, keys in lists.items() if len(keys) == len(labels)]
    if len(fitting := [name for name in fitting if name == path.stem] or fitting) != 1:
        sizes = ", ".join(f"{name} has {len(keys):,}" for name, keys in lists.items())
        raise DataError(
            path,
            f"has {len(labels):,} frames, and in {export.root} {sizes}. Is it a result for another "
            "export? It must hold one split, and be named after it",
        )
    return dict(zip(lists[fitting[0]], labels, strict=True))


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler of lists, dicts and NumPy arrays. It refuses all else, which could run code."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if re.fullmatch(r"numpy\._?core\.multiarray", module) and name == "_reconstruct":
            return import_module("numpy._core.multiarray")._reconstruct
        raise pickle.UnpicklingError(f"it holds {module}.{name}, which is no array")
