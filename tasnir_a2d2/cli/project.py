"""`a2d2 project`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.options import (
    color_option,
    dataset_options,
    given,
    out_folder,
    print_report,
    run_options,
)

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.command("project")
@out_folder
@click.option(
    "--as",
    "kind",
    type=click.Choice(["overlay", "depth", "points"]),
    help="Points on the image (the default), a 16-bit depth map, or a labelled PLY cloud.",
)
@color_option
@click.option("--frame", help="Of the points, such as vehicle. [default: the camera's]")
@click.option("--accumulate", type=float, metavar="SECONDS", help="Gather a drive's lidar.")
@click.option("--dense", is_flag=True, help="Interpolate depth between the points.")
@click.option("--poses", type=Path, metavar="TUM_FILE", help="A refined trajectory of the drive.")
@click.option("--keep-hidden", is_flag=True, help="Project points that the camera cannot see too.")
@run_options
@dataset_options
def command(dataset: "Dataset", out: Path, limit: int | None, **options: Any) -> None:
    """Put lidar and images together. Each frame with lidar gives one file, named after its key."""
    from tasnir_a2d2.commands.project import project

    print_report(lambda: project(dataset, out, limit=limit, **given(options)))
