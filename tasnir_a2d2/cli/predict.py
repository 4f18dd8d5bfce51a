"""`a2d2 predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.networks import (
    keeping_every_split,
    loading_options,
    stages_options,
    typed_split,
)
from tasnir_a2d2.cli.options import dataset_options, given, out_folder, print_report, run_options

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.command("predict")
@out_folder
@click.option("--checkpoint", type=Path, metavar="RUN", required=True, help="From `a2d2 train`.")
@click.option("--blur", multiple=True, metavar="CLASS", help="Blur this class. Repeatable.")
@click.option("--overlays/--no-overlays", default=True, help="Draw the masks on the images.")
@run_options
@stages_options
@loading_options
@keeping_every_split
@dataset_options
def command(
    dataset: "Dataset", out: Path, limit: int | None, overlays: bool, **options: Any
) -> None:
    """Write a network's id masks and overlays, for images of any size.

    The same command resumes a run that was stopped. Without --workers, one process uses every core.
    """
    from tasnir_a2d2.commands.predict import predict

    typed = given({**options, "split": typed_split()})
    print_report(lambda: predict(dataset, out, overlays=overlays, limit=limit, **typed))
