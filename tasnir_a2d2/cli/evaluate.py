"""`a2d2 evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.networks import (
    keeping_every_split,
    loader_option,
    loading_options,
    stages_options,
    typed_split,
)
from tasnir_a2d2.cli.options import dataset_options, given

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.command("evaluate")
@click.option("--checkpoint", type=Path, metavar="RUN", help="What `a2d2 train` wrote.")
@click.option("--predictions", type=Path, metavar="DIR", help="Instead, any tool's id masks.")
@click.option("--score-classes", metavar="A,B,...", help="Average only these, or tas-nir-9.")
@click.option("--allow-other-classes", is_flag=True, help="Match differing classes by name.")
@click.option("--allow-training-frames", is_flag=True, help="Score frames seen in training.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the confusion matrix.")
@stages_options
@loader_option
@loading_options
@keeping_every_split
@dataset_options
def command(dataset: "Dataset", limit: int | None, as_json: bool, **options: Any) -> None:
    """Print per-class IoU and mIoU, on the test split unless --split names another."""
    from tasnir_a2d2.commands.evaluate import evaluate

    scores = evaluate(dataset, split=typed_split(), limit=limit, **given(options))
    click.echo(json.dumps(scores.as_dict()) if as_json else scores)
