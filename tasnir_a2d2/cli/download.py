"""The `download` command. It has its own module, since its choices import the library."""

from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.options import CAMERA_HELP, SCENE_HELP, SPLIT_HELP, given, out_folder
from tasnir_a2d2.fetching import MODALITIES, SUBSETS, Download, format_size


@click.command()
@out_folder
@click.option("--sample", is_flag=True, help="Get about 100 MB of labelled and drive frames.")
@click.option(
    "--subset", type=click.Choice(list(SUBSETS)),
    help="The part of A2D2. [default: labelled, or that of --scene]",
)  # fmt: skip
@click.option("--scene", multiple=True, help=SCENE_HELP)
@click.option("--camera", multiple=True, help=CAMERA_HELP)
@click.option(
    "--modality", type=click.Choice(MODALITIES), multiple=True,
    help="Only this modality. Repeatable. [default: all]",
)  # fmt: skip
@click.option("--split", help=SPLIT_HELP)
@click.option("--limit", type=click.IntRange(1), help="Download at most this many frames.")
@click.option("--dry-run", is_flag=True, help="Show the size, and write nothing.")
@click.option("--overwrite", is_flag=True, help="Replace files that differ from the source.")
@click.option("--workers", type=click.IntRange(1, 64), help="Parallel downloads. [default: 8]")
@click.option("--source", metavar="URL", help="Use this s3:// mirror instead of Audi's.")
def download(out: Path, **options: Any) -> None:
    """Download a part of A2D2, with its calibration and licence, from Audi's public bucket.

    Each file is verified. The same command resumes a run that was stopped.
    """
    is_dry = options["dry_run"]
    done = ta.download(out, announce=lambda plan: _announce(plan, is_dry), **given(options))
    if not is_dry:
        click.echo(f"{done} in {done.out}")


def _announce(plan: Download, is_result: bool) -> None:
    """Print the size of a download: as the result of a dry run, or else to standard error."""
    click.echo(f"{plan}; {format_size(plan.missing_bytes)} to fetch", err=not is_result)
    for note in plan.notes:
        click.echo(note, err=True)
