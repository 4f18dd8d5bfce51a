"""`a2d2 visualize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.options import color_option, dataset_options, given

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


class _AlsoClouds(click.Command):
    """A PLY file is no dataset, so it passes by the options that open one."""

    def invoke(self, ctx: click.Context) -> object:
        first, *others = ctx.params["sources"]
        if others or not first.lower().endswith(".ply"):
            return super().invoke(ctx)
        from tasnir_a2d2.commands.visualize import visualize

        return visualize(first, ctx.params["out"])


@click.command("visualize", cls=_AlsoClouds)
@click.option("-o", "--out", type=Path, metavar="FILE", help=".png, .mp4, .rrd or .geojson.")
@click.option(
    "--show",
    type=click.Choice(["sheet", "surround", "mosaic", "panorama", "bus", "rig"]),
    help="What a .png or .mp4 shows. [default: surround for a drive, else sheet]",
)
@color_option
@dataset_options
def command(dataset: "Dataset", out: Path | None, **options: Any) -> None:
    """Open a 3D window on frames, a drive or a PLY cloud; or, with -o, draw into a file.

    In the window, N and P step through the frames, C changes the colouring and Q quits.
    A picture shows the first frame with the most to see; --key or --start chooses another.
    """
    from tasnir_a2d2.commands.visualize import visualize

    if path := visualize(dataset, out, **given(options)):
        click.echo(path)
