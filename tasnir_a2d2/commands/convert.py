"""`ta.convert`, which writes a dataset in another format."""

from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from devkit.core.dataset import Dataset, as_dataset
from devkit.errors import RequestError, unknown
from tasnir_a2d2.export import FORMATS
from tasnir_a2d2.jobs import Job, Report, RunOptions, run


def convert(dataset: Dataset, out: str | Path, *, to: str, **options: Any) -> Report:
    """Write a dataset, with its views applied, into a folder in another format.

    The same call resumes a run that was stopped. Frames that lack what the format needs are
    skipped.

    Args:
        dataset: The frames to write.
        out: A new or empty folder outside the data set, or the folder of a run to resume.
        to: The format: `hdf5`, `kitti`, `semantic-kitti`, `cityscapes`, `coco`, `yolo`,
            `xmuda`, `colmap`, `mcap` or `csv`.
        **options: The options of the run and of the format.

            - `limit`: The largest number of frames to write.
            - `workers`: The number of processes. The default is one for each core.
            - `scheduler`: The address of a Dask scheduler to run on instead.
            - `shard`: `"I/N"` or `(I, N)`, to do only part I of N.
            - `scheme` (formats with splits): The split scheme, as a name or a TOML file. The
              default is that of the selection, or else the data's own, or `xmuda` for xmuda.
            - `objects` (coco, yolo): `instances` (the default), `boxes` for the projected 3D
              boxes, or classes of the label, such as `["Traffic sign", "Traffic signal"]`.
            - `segment` (yolo): Write polygons instead of boxes.
            - `voxel` (colmap): The spacing of the points in metres, by default 0.1.
            - `jpeg` (hdf5): A JPEG quality from 1 to 100. By default images are lossless.
            - `a2d2_names` (kitti): Keep A2D2's box classes.
            - `keep_hidden` (semantic-kitti, xmuda): Also label points that the camera cannot see.
            - `poses` (semantic-kitti, colmap, mcap): A TUM file with the drive's trajectory.
            - `frames_per_file` (mcap): The number of frames in an MCAP file, by default 900.
            - `horizons` (csv): The seconds ahead at which to add the steering and the position.

    Returns:
        The numbers of frames that were written and skipped.

    Raises:
        RequestError: The format or an option is invalid, or the folder holds other output.
        MissingError: No frame has what the format needs, or its extra is not installed.
        FramesFailedError: Some frames are damaged. All others are finished first.
    """
    run_options = {key: options.pop(key) for key in RunOptions.__annotations__ if key in options}
    if to not in FORMATS:
        raise RequestError(unknown("format", to, FORMATS))
    job: type[Job] = resolve_name(FORMATS[to])
    known = [field.name for field in fields(job) if field.init]
    for option in options.keys() - known:
        raise RequestError(unknown(f"{to} option", option, known))
    if "scheme" in known and not options.get("scheme"):
        options["scheme"] = as_dataset(dataset).scheme
    return run(job(**options), dataset, out, **run_options)
