"""The commands that apply a network and its post-processing: `predict` and `benchmark`.

They leave `--split` to the library, since it may name a split that only a training run records.
"""

from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.network_options import (
    CHECKPOINT_HELP,
    network_options,
    scoring_options,
    stages_options,
)
from tasnir_a2d2.cli.options import (
    SectionedCommand,
    dataset_options,
    given,
    out_folder,
    print_report,
    run_options,
)

_logits_option = click.option(
    "--logits", type=Path, metavar="DIR", help="Another model's logits, as KEY.npy of (K, H, W)."
)


@click.command(cls=SectionedCommand)
@out_folder
@click.option("--checkpoint", type=Path, metavar="RUN", help=CHECKPOINT_HELP)
@_logits_option
@click.option("--nir", type=Path, metavar="FILE", help="The NIR of a single image or video.")
@click.option("--blur", multiple=True, metavar="CLASS", help="Blur this class. Repeatable.")
@click.option("--overlays/--no-overlays", default=True, help="Draw the masks on the images.")
@run_options
@stages_options
@network_options
@dataset_options("split", "limit")
def predict(dataset: "ta.Dataset", out: Path, overlays: bool, **options: Any) -> None:
    """Write a network's id masks and overlays, for a data set, a single image or a video.

    The same command resumes a run that was stopped. Without --workers, one process uses every core.
    """
    print_report(lambda: ta.predict(dataset, out, overlays=overlays, **given(options)))


@click.command(cls=SectionedCommand)
@click.option("-o", "--out", type=Path, metavar="DIR", required=True, help="The results folder.")
@click.option(
    "--checkpoint",
    type=Path,
    metavar="RUN",
    multiple=True,
    help=f"{CHECKPOINT_HELP} Repeat it to compare several.",
)
@_logits_option
@click.option("--fit-split", help="The split to fit, tune and choose on. [default: val]")
@scoring_options
@click.option(
    "--fit-frames", type=click.IntRange(1), help="Tune on at most this many frames. [default: 20]"
)
@click.option(
    "--temperature-network",
    type=click.Choice(["ranked", "published"]),
    help="What predicts the local temperature. [default: ranked]",
)
@click.option("--crf-backend", metavar="NAME", help="numba or pydensecrf. [default: numba]")
@network_options
@dataset_options("split", "limit")
def benchmark(dataset: "ta.Dataset", out: Path, **options: Any) -> None:
    """Fit temperature scaling, index fusion and the CRF, and score each combination.

    It fits on the validation split and scores the test split, unless --split names another.
    """
    click.echo(ta.benchmark(dataset, out, **given(options)))
