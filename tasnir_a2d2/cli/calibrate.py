"""`a2d2 calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.map import new_folder
from tasnir_a2d2.cli.options import WholeNumbers, dataset_options, given

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.group("calibrate")
def command() -> None:
    """Write a refined cams_lidars.json, which every command takes with --calibration.

    Go in the order lidars, intrinsics, cameras, and give each the file from the step before.
    """


@command.command()
@new_folder
@dataset_options
def lidars(dataset: "Dataset", out: Path) -> None:
    """Register the lidars to front_center, at the drive's longest stop."""
    click.echo(ta.calibrate_lidars(dataset, out))


@command.command()
@click.argument("pictures", metavar="PICTURES...", type=Path, nargs=-1, required=True)
@new_folder
@click.option(
    "--board", type=WholeNumbers("COLSxROWS", 2), required=True,
    help="Inner corners: 9x6 for a board of 10 by 7 squares.",
)  # fmt: skip
@click.option("--camera", help="Whose pictures they are. [default: front_center]")
@click.option("--lens", help="telecam or fisheye. [default: as in --calibration]")
@click.option(
    "--calibration", type=Path, metavar="FILE",
    help="The cams_lidars.json to refine. Without it, no data set opens with the result.",
)  # fmt: skip
def intrinsics(**options: Any) -> None:
    """Find K, d and M from raw checkerboard pictures, or folders of them."""
    click.echo(ta.calibrate_intrinsics(**given(options)))


@command.command()
@new_folder
@dataset_options
def cameras(dataset: "Dataset", out: Path) -> None:
    """Find the cameras' angles from depth edges, while the vehicle moves."""
    click.echo(ta.calibrate_cameras(dataset, out))
