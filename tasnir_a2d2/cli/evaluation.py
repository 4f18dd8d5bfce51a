"""The `evaluate` command, and the options with which the viewers take predictions too.

It leaves `--split` to the library, since it may name an export's list, or a split that only a
training run records.
"""

import json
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
    RUNNING,
    SectionedCommand,
    combined,
    dataset_options,
    given,
    shared_option,
)

prediction_options = combined(
    click.option(
        "--task",
        type=click.Choice(["masks", "points", "depth", "boxes", "boxes2d", "instances"]),
        help="What the predictions are. [default: as their files show]",
    ),
    click.option(
        "--export", type=Path, metavar="DIR", help="The export that the predictions were made for."
    ),
    click.option(
        "--objects", metavar="WHICH",
        help="boxes2d, instances: the true objects, as in `convert`, if there is no export.",
    ),
    click.option(
        "--min-score", type=float,
        help="Detections from this score on are drawn, and count among a frame's errors. "
        "[default: 0.3]",
    ),
)  # fmt: skip
"""The options that say how to read `--predictions`."""


@click.command(cls=SectionedCommand)
@click.option(
    "--predictions", type=Path, metavar="PATH", multiple=True,
    help="A folder or a file that another tool wrote. Repeat it to compare several.",
)  # fmt: skip
@click.option("--checkpoint", type=Path, metavar="RUN", help=CHECKPOINT_HELP)
@click.option("-o", "--out", type=Path, metavar="DIR", help="Write results.json and report.html.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@prediction_options
@click.option("--median-scaling", is_flag=True, help="depth: scale each frame to the true median.")
@click.option("--keep-hidden", is_flag=True, help="points: score those hidden from the camera too.")
@click.option(
    "--branch", type=click.Choice(["3d", "2d", "ensemble"]),
    help="points: which of xMUDA's pseudo-labels to score. [default: 3d]",
)  # fmt: skip
@scoring_options
@stages_options
@network_options
@shared_option(
    RUNNING, "--workers", type=click.IntRange(0),
    help="The number of processes. [default: one per core for a long job]",
)  # fmt: skip
@shared_option(RUNNING, "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@dataset_options("split", "limit")
def evaluate(
    dataset: "ta.Dataset", predictions: tuple[Path, ...], as_json: bool, **options: Any
) -> None:
    """Score predictions or a network, on the test split unless --split names another.

    With an export, the default is the list that the predictions cover.
    """
    which: Any = [*predictions] if len(predictions) > 1 else next(iter(predictions), None)
    result = ta.evaluate(dataset, predictions=which, **given(options))
    click.echo(json.dumps(result.as_dict()) if as_json else result)
