"""`a2d2 train`."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.networks import (
    device_option,
    keeping_every_split,
    loader_option,
    precision_option,
    typed_split,
)
from tasnir_a2d2.cli.options import SIZE, dataset_options, out_folder

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.command("train")
@out_folder
@click.option(
    "--recipe", default="quick", show_default=True, metavar="NAME_OR_TOML",
    help="quick, a2d2-pspnet-r101, a2d2-pspnet-r50, a2d2-pspnet-r50-scratch, "
    "tas-nir-deeplabv3plus or a file. The options below override it.",
)  # fmt: skip
@click.option("--model", help="deeplabv3plus, pspnet, module:factory or an entry point.")
@click.option("--backbone", help="resnet18, resnet50 or resnet101.")
@click.option("--output-stride", type=int, help="8 or 16.")
@click.option("--pretrained/--no-pretrained", default=None, help="Start from ImageNet weights.")
@click.option("--nir/--no-nir", default=None, help="Add NIR as a fourth channel.")
@click.option("--steps", type=int, help="How many batches to learn from.")
@click.option("--batch-size", type=int, help="Crops in a step, over all processes.")
@click.option("--crop-size", type=SIZE, help="Of the random crops, such as 512x512.")
@click.option("--learning-rate", type=float, help="The head's, at its peak.")
@click.option("--seed", type=int, help="Of all random choices.")
@precision_option
@click.option(
    "--set", "fields", multiple=True, metavar="FIELD=VALUE",
    help="Any other field of the recipe, such as scale_range=[1,2]. Repeatable.",
)  # fmt: skip
@device_option
@loader_option
@keeping_every_split
@dataset_options
def command(
    dataset: "Dataset", out: Path, limit: int | None, fields: tuple[str, ...], **options: Any
) -> None:
    """Train a segmentation network, on the train split unless --split names another.

    For a folder without splits, it makes them from blocks of neighbouring frames and records them
    with the run. --split all trains on every frame.

    The same command resumes a run that was stopped. Under torchrun, the processes train together.
    """
    from tasnir_a2d2.commands.train import train

    typed = {name: value for name, value in options.items() if value is not None}
    recipe = _recipe(typed.pop("recipe"), fields)
    selection: dict[str, Any] = {"split": typed_split(), "exclude": _excluded(), "limit": limit}
    click.echo(train(dataset, out, recipe=recipe, **selection, **typed))


def _excluded() -> list[str]:
    """The dataset comes without these, but validation may look beyond it."""
    from tasnir_a2d2.checks.findings import CheckReport

    reports = click.get_current_context().params["exclude"]
    return [key for report in reports for key in CheckReport.load(report).error_keys]


def _recipe(name: str, fields: tuple[str, ...]) -> Any:
    from baselines.recipes import load_recipe

    return load_recipe(name, **dict(map(_field, fields)))


def _field(text: str) -> tuple[str, object]:
    """The value is TOML, or else plain text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise click.BadParameter(f"{text!r} is not of the form FIELD=VALUE.", param_hint="--set")
    try:
        return name.replace("-", "_"), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.replace("-", "_"), value
