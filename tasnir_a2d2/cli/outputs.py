"""The commands that turn data into files: `convert`, `project`, `visualize` and `demo`."""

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

_color_option = click.option(
    "--color",
    type=click.Choice(["depth", "reflectance", "sensor", "class", "image"]),
    help="What colours the points.",
)


@click.command(cls=SectionedCommand)
@out_folder
@click.option("--to", type=click.Choice(list(FORMATS)), required=True, help="The format.")
@click.option(
    "--jpeg", type=int, is_flag=False, flag_value=95, metavar="[QUALITY]",
    help="hdf5: store images as JPEG, at quality 95 unless given.",
)  # fmt: skip
@click.option(
    "--horizon", "horizons", type=float, multiple=True, metavar="SECONDS",
    help="csv: add the steering signals this many seconds later. Repeatable.",
)  # fmt: skip
@click.option(
    "--scheme",
    help="How frames are divided into splits: authors, xmuda or a TOML file. "
    "[default: that of --split]",
)
@click.option("--a2d2-names", is_flag=True, help="kitti: keep A2D2's box classes.")
@click.option(
    "--poses", type=Path, metavar="TUM_FILE",
    help="semantic-kitti, mcap: use this trajectory, such as that of `a2d2 map`.",
)  # fmt: skip
@click.option("--frames-per-file", type=int, help="mcap: frames in each file. [default: 900]")
@click.option(
    "--keep-hidden",
    is_flag=True,
    help="semantic-kitti: label the points that the camera cannot see too.",
)
@run_options
@dataset_options("limit")
def convert(dataset: "ta.Dataset", out: Path, to: str, **options: Any) -> None:
    """Write the data in another format, after any --undistort, --crop, --size and --taxonomy.

    The same command resumes a run that was stopped.
    """
    print_report(lambda: ta.convert(dataset, out, to=to, **given(options)))


@click.command(cls=SectionedCommand)
@out_folder
@click.option(
    "--as",
    "kind",
    type=click.Choice(["overlay", "depth", "points"]),
    help="Points on the image (the default), a 16-bit depth map, or a labelled PLY cloud.",
)
@_color_option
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
    """Project lidar into images. Each frame with lidar gives one file, named after its key."""
    print_report(lambda: ta.project(dataset, out, **given(options)))


class _VisualizeCommand(SectionedCommand):
    """A command that also takes a PLY file as SRC, which it does not open as a dataset."""

    def invoke(self, ctx: click.Context) -> object:
        first, *others = ctx.params["sources"]
        if others or not first.lower().endswith(".ply"):
            return super().invoke(ctx)
        return ta.visualize(first, ctx.params["out"])


@click.command(cls=_VisualizeCommand)
@click.option("-o", "--out", type=Path, metavar="FILE", help="A .png, .mp4, .rrd or .geojson.")
@click.option(
    "--show",
    type=click.Choice(["sheet", "surround", "mosaic", "panorama", "bus", "rig"]),
    help="What a .png or .mp4 shows. [default: surround for a drive, else sheet]",
)
@_color_option
@dataset_options()
def visualize(dataset: "ta.Dataset", out: Path | None, **options: Any) -> None:
    """Open a 3D window on frames, a drive or a PLY cloud. With -o, draw into a file instead.

    In the window, N and P step through the frames, C changes the colouring and Q quits.
    A .png shows the first frame with the most modalities. --key or --start chooses another.
    """
    if path := ta.visualize(dataset, out, **given(options)):
        click.echo(path)


@click.command()
@click.argument("folder", metavar="[DIR]", type=Path, default="demo")
@click.option("--baselines", is_flag=True, help="Also train and benchmark a small network.")
def demo(folder: Path, baselines: bool) -> None:
    """Write a small SYNTHETIC data set into DIR (./demo), and run the main commands on it."""
    results = ta.demo(folder, baselines=baselines)
    click.echo("\nAll of this is synthetic. Have a look:")
    for path in results:
        click.echo(f"  {path}")
