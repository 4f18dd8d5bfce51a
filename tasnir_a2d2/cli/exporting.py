"""The `convert` command."""

from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.options import (
    SectionedCommand,
    dataset_options,
    given,
    out_folder,
    print_report,
    run_options,
)
from tasnir_a2d2.export import FORMATS


@click.command(cls=SectionedCommand)
@out_folder
@click.option("--to", type=click.Choice(list(FORMATS)), required=True, help="The format.")
@click.option(
    "--jpeg", type=int, is_flag=False, flag_value=95, metavar="[QUALITY]",
    help="hdf5: store images as JPEG, at quality 95 unless given.",
)  # fmt: skip
@click.option(
    "--horizon", "horizons", type=float, multiple=True, metavar="SECONDS",
    help="csv: add the steering signals and the position this many seconds later. Repeatable.",
)  # fmt: skip
@click.option(
    "--scheme",
    help="How frames are divided into splits: authors, xmuda or a TOML file. "
    "[default: that of --split]",
)
@click.option(
    "--objects", multiple=True, metavar="instances|boxes|CLASSES",
    help="coco, yolo: take the objects from the instances (the default), from the 3D boxes, or "
    "from classes of the label, such as 'Car,Traffic sign'. Repeatable.",
)  # fmt: skip
@click.option("--segment", is_flag=True, help="yolo: write polygons instead of boxes.")
@click.option("--voxel", type=float, metavar="METRES", help="colmap: point spacing. [default: 0.1]")
@click.option("--a2d2-names", is_flag=True, help="kitti: keep A2D2's box classes.")
@click.option(
    "--poses", type=Path, metavar="TUM_FILE",
    help="semantic-kitti, colmap, mcap: use this trajectory, such as that of `a2d2 map`.",
)  # fmt: skip
@click.option("--frames-per-file", type=int, help="mcap: frames in each file. [default: 900]")
@click.option(
    "--keep-hidden",
    is_flag=True,
    help="semantic-kitti, xmuda: label the points that the camera cannot see too.",
)
@run_options
@dataset_options("limit")
def convert(dataset: "ta.Dataset", out: Path, to: str, **options: Any) -> None:
    """Write the data in another format, after any --undistort, --crop, --size and --taxonomy.

    The same command resumes a run that was stopped.
    """
    options["objects"] = ",".join(options["objects"]) or None
    print_report(lambda: ta.convert(dataset, out, to=to, **given(options)))
