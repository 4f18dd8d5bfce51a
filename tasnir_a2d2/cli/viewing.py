"""The `visualize` command."""

from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.evaluation import prediction_options
from tasnir_a2d2.cli.options import (
    SectionedCommand,
    dataset_options,
    given,
)

color_option = click.option(
    "--color",
    type=click.Choice(["depth", "reflectance", "sensor", "class", "image"]),
    help="What colours the points.",
)


class _VisualizeCommand(SectionedCommand):
    """A command that also takes a PLY file as SRC, which it does not open as a dataset."""

    def invoke(self, ctx: click.Context) -> object:
        first, *others = ctx.params["sources"]
        if others or not first.lower().endswith(".ply"):
            return super().invoke(ctx)
        return ta.visualize(first, ctx.params["out"], predictions=ctx.params["predictions"])


@click.command(cls=_VisualizeCommand)
@click.option("-o", "--out", type=Path, metavar="FILE", help="A .png, .mp4, .rrd or .geojson.")
@click.option(
    "--show",
    type=click.Choice(["sheet", "grid", "surround", "mosaic", "panorama", "bus", "rig"]),
    help="What a .png or .mp4 shows. [default: surround for a drive, else sheet]",
)
@color_option
@click.option(
    "--predictions", type=Path, metavar="PATH", help="Draw what another tool wrote over the truth."
)
@prediction_options
@click.option("--median-scaling", is_flag=True, help="depth: scale each frame to the true median.")
@dataset_options()
def visualize(dataset: "ta.Dataset", out: Path | None, **options: Any) -> None:
    """Open a 3D window on frames, a drive or a PLY cloud. With -o, draw into a file instead.

    In the window, N and P step through the frames, space plays, and a panel lists all keys.
    A .png shows the first frame with the most modalities. --key or --start chooses another.
    """
    if path := ta.visualize(dataset, out, **given(options)):
        click.echo(path)
