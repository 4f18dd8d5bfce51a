"""`a2d2 convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.options import dataset_options, given, out_folder, print_report, run_options
from tasnir_a2d2.export import FORMATS

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.command("convert")
@out_folder
@click.option("--to", type=click.Choice(list(FORMATS)), required=True, help="The format.")
@click.option(
    "--jpeg", type=int, is_flag=False, flag_value=95, metavar="[QUALITY]",
    help="hdf5: store images as JPEG, at quality 95 unless given.",
)  # fmt: skip
@click.option(
    "--horizon", "horizons", type=float, multiple=True, metavar="SECONDS",
    help="csv: add the steering this far ahead. Repeatable.",
)  # fmt: skip
@click.option("--scheme", help="Sort into splits by this. [default: that of --split, or authors]")
@click.option("--a2d2-names", is_flag=True, help="kitti: keep A2D2's box classes.")
@click.option(
    "--poses", type=Path, metavar="TUM_FILE",
    help="semantic-kitti, mcap: a refined trajectory, as `a2d2 map` writes it.",
)  # fmt: skip
@click.option("--frames-per-file", type=int, help="mcap: where to split a bag. [default: 900]")
@click.option("--keep-hidden", is_flag=True, help="semantic-kitti: label hidden points too.")
@run_options
@dataset_options
def command(dataset: "Dataset", out: Path, to: str, limit: int | None, **options: Any) -> None:
    """Write the data, with its views applied, in another format.

    The same command resumes a run that was stopped.
    """
    from tasnir_a2d2.commands.convert import convert

    print_report(lambda: convert(dataset, out, to=to, limit=limit, **given(options)))
