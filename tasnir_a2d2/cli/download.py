"""`a2d2 download`."""

from pathlib import Path
from typing import Any

import click

from tasnir_a2d2.cli.options import given, out_folder
from tasnir_a2d2.commands.download import download
from tasnir_a2d2.fetching import MODALITIES, SUBSETS, Download, readable


@click.command("download")
@out_folder
@click.option("--sample", is_flag=True, help="About 100 MB: labelled frames and some of a drive.")
@click.option(
    "--subset", type=click.Choice(list(SUBSETS)), help="[default: labelled, or that of --scene]"
)
@click.option("--scene", multiple=True, help="Such as 20181107_133258. Repeatable.")
@click.option("--camera", multiple=True, help="Such as front_center. Repeatable.")
@click.option(
    "--modality", type=click.Choice(MODALITIES), multiple=True, help="Repeatable. [default: all]"
)
@click.option("--split", help="train, val, test or all; also xmuda/test or FILE.toml/NAME.")
@click.option("--limit", type=click.IntRange(1), help="At most this many frames.")
@click.option("--dry-run", is_flag=True, help="Show the size, and write nothing.")
@click.option("--overwrite", is_flag=True, help="Replace files that differ from the source.")
@click.option("--workers", type=click.IntRange(1, 64), help="Files at a time. [default: 8]")
@click.option("--source", metavar="URL", help="Another s3:// mirror than Audi's.")
def command(out: Path, **options: Any) -> None:
    """Fetch a part of A2D2, with its calibration and licence, from Audi's public bucket.

    Each file is verified. The same command resumes a run that was stopped.
    """
    is_dry = options["dry_run"]
    done = download(out, announce=lambda plan: _announce(plan, is_dry), **given(options))
    if not is_dry:
        click.echo(f"{done} in {done.out}")


def _announce(plan: Download, is_result: bool) -> None:
    click.echo(f"{plan}; {readable(plan.missing_bytes)} to fetch", err=not is_result)
    for note in plan.notes:
        click.echo(note, err=True)
