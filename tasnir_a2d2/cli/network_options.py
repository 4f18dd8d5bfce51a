"""The options that the commands which run a network share."""

from pathlib import Path

import click

from tasnir_a2d2.cli.options import (
    RUNNING,
    combined,
    shared_option,
)

CHECKPOINT_HELP = "The folder or model file that `a2d2 train` wrote."
device_options = combined(
    shared_option(RUNNING, "--device", help="cpu, cuda or cuda:N. [default: a GPU if any]"),
    shared_option(
        RUNNING, "--precision", type=click.Choice(["auto", "fp32", "bf16", "fp16"]),
        help="The floating-point type. auto uses 16 bits if the hardware supports them.",
    ),
)  # fmt: skip
loader_option = shared_option(
    RUNNING, "--workers", type=click.IntRange(0), help="Data loader processes. [default: 0 on CPU]"
)
trust_option = click.option(
    "--trust-model", is_flag=True, help="Run the code of the plug-in model that the file names."
)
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
