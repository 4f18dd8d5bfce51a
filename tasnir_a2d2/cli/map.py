"""`a2d2 map`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from tasnir_a2d2.cli.options import dataset_options, given

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset

new_folder = click.option(
    "-o", "--out", type=Path, metavar="DIR", required=True, help="A new or empty folder."
)


@click.command("map")
@new_folder
@click.option("--voxel", type=float, metavar="METRES", help="The map's grain. [default: 0.2]")
@click.option("--color/--no-color", default=True, help="From the cameras. [default: color]")
@dataset_options
def command(dataset: "Dataset", out: Path, voxel: float | None, color: bool) -> None:
    """Register a drive's lidar sweeps, and write its trajectory and a coloured map.

    --start and --end choose a part of the drive. Other commands take the trajectory with --poses.
    """
    from tasnir_a2d2.commands import map as maps

    try:
        click.echo(maps.map(dataset, out, color=color, **given({"voxel": voxel})))
    except maps.DamagedMapError as error:
        click.echo(error.result)
        raise
