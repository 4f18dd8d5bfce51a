"""`a2d2 benchmark`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.networks import keeping_every_split, loading_options, typed_split
from tasnir_a2d2.cli.options import dataset_options, given

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.command("benchmark")
@click.option("-o", "--out", type=Path, metavar="DIR", required=True, help="For the results.")
@click.option(
    "--checkpoint",
    type=Path,
    metavar="RUN",
    required=True,
    multiple=True,
    help="What `a2d2 train` wrote. Repeat it to compare several.",
)
@click.option("--fit-split", help="What to fit, tune and choose on. [default: val]")
@click.option("--score-classes", metavar="A,B,...", help="Average only these, or tas-nir-9.")
@click.option("--fit-frames", type=click.IntRange(1), help="The most to tune on. [default: 20]")
@click.option("--crf-backend", metavar="NAME", help="numba or pydensecrf. [default: numba]")
@click.option("--allow-other-classes", is_flag=True, help="Match differing classes by name.")
@click.option("--allow-training-frames", is_flag=True, help="Use frames seen in training.")
@loading_options
@keeping_every_split
@dataset_options
def command(dataset: "Dataset", out: Path, limit: int | None, **options: Any) -> None:
    """Fit temperature scaling, index fusion and the CRF, and score each combination.

    It fits on the validation split and scores the test split, unless --split names another.
    """
    from tasnir_a2d2.commands.benchmark import benchmark

    click.echo(benchmark(dataset, out, limit=limit, **given({**options, "split": typed_split()})))
