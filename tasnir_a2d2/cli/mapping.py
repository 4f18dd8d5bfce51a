"""The commands that estimate geometry: `map` and `calibrate`."""

from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.options import SectionedCommand, WholeNumbers, dataset_options, given

_new_folder = click.option(
    "-o", "--out", type=Path, metavar="DIR", required=True, help="A new or empty folder."
)


@click.command(
    cls=SectionedCommand,
    epilog="--start and --end choose a part of the drive. Other commands take the trajectory with "
    "--poses.",
)
@_new_folder
@click.option("--voxel", type=float, metavar="METRES", help="The voxel size. [default: 0.2]")
@click.option("--color/--no-color", default=True, help="Colour the map. [default: color]")
@dataset_options()
def map(dataset: "ta.Dataset", out: Path, voxel: float | None, color: bool) -> None:
    """Register a drive's lidar sweeps, and write its trajectory and a coloured map."""
    try:
        click.echo(ta.map(dataset, out, color=color, **given({"voxel": voxel})))
    except ta.DamagedMapError as error:
        click.echo(error.result)
        raise


@click.group()
def calibrate() -> None:
    """Calibrate A2D2's sensors, or the NIR camera of a folder of images.

    lidars, intrinsics and cameras write a refined cams_lidars.json, which every command takes with
    --calibration. Run them in this order, and give each the file of the step before. nir writes a
    dataset.toml.
    """


@calibrate.command(cls=SectionedCommand)
@_new_folder
@dataset_options()
def lidars(dataset: "ta.Dataset", out: Path) -> None:
    """Register the lidars to front_center, at the drive's longest stop."""
    click.echo(ta.calibrate_lidars(dataset, out))


@calibrate.command(cls=SectionedCommand)
@click.argument("pictures", metavar="IMAGES...", type=Path, nargs=-1, required=True)
@_new_folder
@click.option(
    "--board", type=WholeNumbers("COLSxROWS", 2), required=True,
    help="The number of inner corners: 9x6 for a board of 10 by 7 squares.",
)  # fmt: skip
@click.option("--camera", help="The camera that took the images. [default: front_center]")
@click.option("--lens", help="The lens model: telecam or fisheye. [default: as in --calibration]")
@click.option(
    "--calibration", type=Path, metavar="FILE",
    help="The cams_lidars.json to refine. Without it, no data set opens with the result.",
)  # fmt: skip
def intrinsics(**options: Any) -> None:
    """Find a camera's matrices and distortion from raw checkerboard images, or folders of them."""
    click.echo(ta.calibrate_intrinsics(**given(options)))


@calibrate.command(cls=SectionedCommand)
@_new_folder
@dataset_options()
def cameras(dataset: "ta.Dataset", out: Path) -> None:
    """Find the cameras' angles from depth edges, while the vehicle moves."""
    click.echo(ta.calibrate_cameras(dataset, out))


@calibrate.command(cls=SectionedCommand)
@_new_folder
@click.option("--pairs", type=int, help="Use up to this many pairs, evenly spaced. [default: 12]")
@dataset_options()
def nir(dataset: "ta.Dataset", out: Path, pairs: int | None) -> None:
    """Register a NIR camera to the visible one from their images, and write a dataset.toml."""
    click.echo(ta.calibrate_nir(dataset, out, **given({"pairs": pairs})))
