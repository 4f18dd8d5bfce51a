"""The `train` command.

It leaves `--split` to the library, since it may name a split that only a training run records.
"""

import tomllib
from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.network_options import device_options, loader_option
from tasnir_a2d2.cli.options import (
    SIZE,
    SectionedCommand,
    dataset_options,
    out_folder,
)


@click.command(cls=SectionedCommand)
@out_folder
@click.option(
    "--recipe", metavar="NAME_OR_TOML",
    help="quick (the default), foundation, a2d2-foundation, a2d2-pspnet-r101, a2d2-pspnet-r50, "
    "a2d2-pspnet-r50-scratch, tas-nir-deeplabv3plus or a file. The options below override it.",
)  # fmt: skip
@click.option(
    "--init", type=click.Path(path_type=Path), metavar="RUN",
    help="Fine-tune this run, by its own recipe unless --recipe names another.",
)  # fmt: skip
@click.option("--trust-model", is_flag=True, help="Let --init run the code of a plug-in model.")
@click.option("--model", help="deeplabv3plus, pspnet, fpn, module:factory or an entry point.")
@click.option("--backbone", help="A model of timm, such as resnet50 or convnext_tiny.")
@click.option("--output-stride", type=int, help="The backbone's output stride, such as 8 or 16.")
@click.option("--pretrained/--no-pretrained", default=None, help="Start from pretrained weights.")
@click.option("--nir/--no-nir", default=None, help="Add NIR as a fourth channel.")
@click.option("--steps", type=int, help="The number of training steps.")
@click.option("--batch-size", type=int, help="The crops in a step, over all processes.")
@click.option("--crop-size", type=SIZE, help="The size of the random crops, such as 512x512.")
@click.option("--learning-rate", type=float, help="The peak learning rate of the head.")
@click.option("--seed", type=int, help="The seed of all random choices.")
@click.option(
    "--set", "fields", multiple=True, metavar="FIELD=VALUE",
    help="Any other field of the recipe, such as scale_range=[1,2]. Repeatable.",
)  # fmt: skip
@device_options
@loader_option
@dataset_options("split", "limit")
def train(dataset: "ta.Dataset", out: Path, fields: tuple[str, ...], **options: Any) -> None:
    """Train a segmentation network, on the train split unless --split names another.

    For a folder without splits, it makes them from blocks of neighbouring frames and records them
    with the run. --split all trains on every frame.

    The same command resumes a run that was stopped. Under torchrun, the processes train together.
    """
    from baselines.recipes import load_recipe

    typed = {name: value for name, value in options.items() if value is not None}
    changes = dict(map(_parse_field, fields))
    load_recipe(**changes)  # refuses a name that is an argument of `train` but no field
    # The dataset already lacks these frames, but validation may use frames outside the selection.
    reports = click.get_current_context().params["exclude"]
    exclude = [key for report in reports for key in ta.CheckReport.load(report).error_keys]
    click.echo(ta.train(dataset, out, exclude=exclude, **changes | typed))


def _parse_field(text: str) -> tuple[str, Any]:
    """Parse the FIELD=VALUE of `--set`. The value is read as TOML, or else as plain text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise click.BadParameter(f"{text!r} is not of the form FIELD=VALUE.", param_hint="--set")
    try:
        return name.replace("-", "_"), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.replace("-", "_"), value
