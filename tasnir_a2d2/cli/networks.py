"""Options of the commands that run a network."""

import functools
from pathlib import Path

import click

from tasnir_a2d2.cli.options import Command

device_option = click.option("--device", help="cpu, cuda or cuda:N. [default: a GPU if any]")
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16", "fp16"]),
    help="auto takes 16 bits where the hardware has them.",
)
loader_option = click.option(
    "--workers", type=click.IntRange(0), help="Loader processes. [default: 0 on a CPU]"
)
_trust_option = click.option(
    "--trust-model", is_flag=True, help="Run the code of the plug-in model that the file names."
)


def loading_options(command: Command) -> Command:
    """Those of `load_run`."""
    return device_option(precision_option(_trust_option(command)))


def stages_options(command: Command) -> Command:
    """What follows the network."""
    row = click.option("--stages", metavar="ROW", help="Apply a benchmark's row, such as best.")
    folder = click.option(
        "--stages-from", type=Path, metavar="DIR", help="A benchmark's folder. [default: the run]"
    )
    return row(folder(command))


def keeping_every_split(command: Command) -> Command:
    """Leave `--split` to the library, since it may name a split that only a run records."""
    return functools.wraps(command)(lambda **options: command(**options | {"split": None}))


def typed_split() -> str | None:
    """What `--split` says."""
    split: str | None = click.get_current_context().params["split"]
    return split
