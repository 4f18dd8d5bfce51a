"""The commands `project` and `demo`."""

import shlex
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
from tasnir_a2d2.cli.viewing import color_option


@click.command(cls=SectionedCommand)
@out_folder
@click.option(
    "--as",
    "kind",
    type=click.Choice(["overlay", "depth", "points", "ndvi", "evi"]),
    help="Points on the image (the default), a 16-bit depth map, a labelled PLY cloud, or a "
    "vegetation index as a float32 TIFF.",
)
@color_option
@click.option("--frame", help="The coordinate frame of the PLY cloud. [default: the camera's]")
@click.option(
    "--accumulate", type=float, metavar="SECONDS", help="Gather a drive's lidar over this time."
)
@click.option("--dense", is_flag=True, help="Interpolate depth between the points.")
@click.option("--poses", type=Path, metavar="TUM_FILE", help="Use this trajectory for the drive.")
@click.option("--keep-hidden", is_flag=True, help="Project points that the camera cannot see too.")
@run_options
@dataset_options("limit")
def project(dataset: "ta.Dataset", out: Path, **options: Any) -> None:
    """Project lidar into images, or write NDVI or EVI. Each frame gives a file named by its key."""
    print_report(lambda: ta.project(dataset, out, **given(options)))


@click.command()
@click.argument("folder", metavar="[DIR]", type=Path, default="demo")
@click.option("--baselines", is_flag=True, help="Also train and benchmark a small network.")
def demo(folder: Path, baselines: bool) -> None:
    """Write a small SYNTHETIC data set into DIR (./demo), and run the main commands on it."""
    results = ta.demo(folder, baselines=baselines)
    click.echo("\nAll of this is synthetic. Have a look:")
    for path in results:
        click.echo(f"  {path}")
    click.echo(f"To browse the frames, run: a2d2 browse {shlex.quote(f'{folder}/data/labelled')}")
