"""The options that the commands which run a network share."""

from pathlib import Path

import click

from tasnir_a2d2.cli.options import (
    RUNNING,
    SIZE,
    combined,
    shared_option,
)

CHECKPOINT_HELP = "The folder or model file of `a2d2 train`, or a file of `a2d2 export-model`."
device_options = combined(
    shared_option(RUNNING, "--device", help="cpu, cuda or cuda:N. [default: a GPU if any]"),
    shared_option(
        RUNNING, "--precision", type=click.Choice(["auto", "fp32", "bf16", "fp16"]),
        help="The floating-point type. auto uses 16 bits if the hardware supports them, but fp32 "
        "for inference on a CPU.",
    ),
)  # fmt: skip
loader_option = shared_option(
    RUNNING, "--workers", type=click.IntRange(0), help="Data loader processes. [default: 0 on CPU]"
)
trust_option = click.option(
    "--trust-model", is_flag=True, help="Run the code of the plug-in model that the file names."
)


def _parse_scales(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers, as in 0.75,1,1.25.") from None


network_options = combined(
    click.option("--window", type=SIZE, help="Run in sliding windows of this size."),
    click.option("--flip", is_flag=True, help="Average with the mirrored frame."),
    click.option(
        "--scales", metavar="A,B,...", callback=_parse_scales, help="Average over these zooms."
    ),
    trust_option,
    device_options,
)
"""The keywords of `load_run`."""
stages_options = combined(
    click.option("--stages", metavar="ROW", help="Apply this benchmark row, such as best."),
    click.option(
        "--stages-from", type=Path, metavar="DIR", help="A benchmark's folder. [default: the run]"
    ),
)
scoring_options = combined(
    click.option("--score-classes", metavar="A,B,...", help="Classes to average, or tas-nir-9."),
    click.option("--allow-other-classes", is_flag=True, help="Match differing classes by name."),
    click.option("--allow-training-frames", is_flag=True, help="Use frames seen in training."),
)
