"""The `evaluate` command.

It leaves `--split` to the library, since it may name a split that only a training run records.
"""

import json
from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.network_options import (
    CHECKPOINT_HELP,
    device_options,
    loader_option,
    scoring_options,
    stages_options,
    trust_option,
)
from tasnir_a2d2.cli.options import (
    SectionedCommand,
    dataset_options,
    given,
)


@click.command(cls=SectionedCommand)
@click.option("--checkpoint", type=Path, metavar="RUN", help=CHECKPOINT_HELP)
@click.option("--predictions", type=Path, metavar="DIR", help="Score these id masks instead.")
@scoring_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the confusion matrix.")
@stages_options
@loader_option
@trust_option
@device_options
@dataset_options("split", "limit")
def evaluate(dataset: "ta.Dataset", as_json: bool, **options: Any) -> None:
    """Print per-class IoU and mIoU, on the test split unless --split names another."""
    scores = ta.evaluate(dataset, **given(options))
    click.echo(json.dumps(scores.as_dict()) if as_json else scores)
