"""The commands that run a network: `train`, `evaluate`, `predict` and `benchmark`.

They leave `--split` to the library, since it may name a split that only a training run records.
"""

import json
import tomllib
from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.options import (
    RUNNING,
    SIZE,
    SectionedCommand,
    combined,
    dataset_options,
    given,
    out_folder,
    print_report,
    run_options,
    shared_option,
)

_CHECKPOINT_HELP = "The folder or model file that `a2d2 train` wrote."
_device_options = combined(
    shared_option(RUNNING, "--device", help="cpu, cuda or cuda:N. [default: a GPU if any]"),
    shared_option(
        RUNNING, "--precision", type=click.Choice(["auto", "fp32", "bf16", "fp16"]),
        help="The floating-point type. auto uses 16 bits if the hardware supports them.",
    ),
)  # fmt: skip
_loader_option = shared_option(
    RUNNING, "--workers", type=click.IntRange(0), help="Data loader processes. [default: 0 on CPU]"
)
_trust_option = click.option(
    "--trust-model", is_flag=True, help="Run the code of the plug-in model that the file names."
)
_stages_options = combined(
    click.option("--stages", metavar="ROW", help="Apply this benchmark row, such as best."),
    click.option(
        "--stages-from", type=Path, metavar="DIR", help="A benchmark's folder. [default: the run]"
    ),
)
_scoring_options = combined(
    click.option("--score-classes", metavar="A,B,...", help="Classes to average, or tas-nir-9."),
    click.option("--allow-other-classes", is_flag=True, help="Match differing classes by name."),
    click.option("--allow-training-frames", is_flag=True, help="Use frames seen in training."),
)


@click.command(cls=SectionedCommand)
@out_folder
@click.option(
    "--recipe", default="quick", show_default=True, metavar="NAME_OR_TOML",
    help="quick, a2d2-pspnet-r101, a2d2-pspnet-r50, a2d2-pspnet-r50-scratch, "
    "tas-nir-deeplabv3plus or a file. The options below override it.",
)  # fmt: skip
@click.option("--model", help="deeplabv3plus, pspnet, module:factory or an entry point.")
@click.option("--backbone", help="resnet18, resnet50 or resnet101.")
@click.option("--output-stride", type=int, help="The backbone's output stride: 8 or 16.")
@click.option("--pretrained/--no-pretrained", default=None, help="Start from ImageNet weights.")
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
@_device_options
@_loader_option
@dataset_options("split", "limit")
def train(dataset: "ta.Dataset", out: Path, fields: tuple[str, ...], **options: Any) -> None:
    """Train a segmentation network, on the train split unless --split names another.

    For a folder without splits, it makes them from blocks of neighbouring frames and records them
    with the run. --split all trains on every frame.

    The same command resumes a run that was stopped. Under torchrun, the processes train together.
    """
    from baselines.recipes import load_recipe

    typed = {name: value for name, value in options.items() if value is not None}
    recipe = load_recipe(typed.pop("recipe"), **dict(map(_parse_field, fields)))
    # The dataset already lacks these frames, but validation may use frames outside the selection.
    reports = click.get_current_context().params["exclude"]
    exclude = [key for report in reports for key in ta.CheckReport.load(report).error_keys]
    click.echo(ta.train(dataset, out, recipe=recipe, exclude=exclude, **typed))


def _parse_field(text: str) -> tuple[str, object]:
    """Parse the FIELD=VALUE of `--set`. The value is read as TOML, or else as plain text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise click.BadParameter(f"{text!r} is not of the form FIELD=VALUE.", param_hint="--set")
    try:
        return name.replace("-", "_"), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.replace("-", "_"), value


@click.command(cls=SectionedCommand)
@click.option("--checkpoint", type=Path, metavar="RUN", help=_CHECKPOINT_HELP)
@click.option("--predictions", type=Path, metavar="DIR", help="Score these id masks instead.")
@_scoring_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the confusion matrix.")
@_stages_options
@_loader_option
@_trust_option
@_device_options
@dataset_options("split", "limit")
def evaluate(dataset: "ta.Dataset", as_json: bool, **options: Any) -> None:
    """Print per-class IoU and mIoU, on the test split unless --split names another."""
    scores = ta.evaluate(dataset, **given(options))
    click.echo(json.dumps(scores.as_dict()) if as_json else scores)


@click.command(cls=SectionedCommand)
@out_folder
@click.option("--checkpoint", type=Path, metavar="RUN", required=True, help=_CHECKPOINT_HELP)
@click.option("--blur", multiple=True, metavar="CLASS", help="Blur this class. Repeatable.")
@click.option("--overlays/--no-overlays", default=True, help="Draw the masks on the images.")
@run_options
@_stages_options
@_trust_option
@_device_options
@dataset_options("split", "limit")
def predict(dataset: "ta.Dataset", out: Path, overlays: bool, **options: Any) -> None:
    """Write a network's id masks and overlays, for images of any size.

    The same command resumes a run that was stopped. Without --workers, one process uses every core.
    """
    print_report(lambda: ta.predict(dataset, out, overlays=overlays, **given(options)))


@click.command(cls=SectionedCommand)
@click.option("-o", "--out", type=Path, metavar="DIR", required=True, help="The results folder.")
@click.option(
    "--checkpoint",
    type=Path,
    metavar="RUN",
    required=True,
    multiple=True,
    help=f"{_CHECKPOINT_HELP} Repeat it to compare several.",
)
@click.option("--fit-split", help="The split to fit, tune and choose on. [default: val]")
@_scoring_options
@click.option(
    "--fit-frames", type=click.IntRange(1), help="Tune on at most this many frames. [default: 20]"
)
@click.option("--crf-backend", metavar="NAME", help="numba or pydensecrf. [default: numba]")
@_trust_option
@_device_options
@dataset_options("split", "limit")
def benchmark(dataset: "ta.Dataset", out: Path, **options: Any) -> None:
    """Fit temperature scaling, index fusion and the CRF, and score each combination.

    It fits on the validation split and scores the test split, unless --split names another.
    """
    click.echo(ta.benchmark(dataset, out, **given(options)))
