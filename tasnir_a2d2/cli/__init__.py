"""The `a2d2` command. Each subcommand is a module that parses, calls the library and prints."""

import atexit
import gc
import sys
from importlib import import_module
from typing import Any

import click

from devkit.errors import Error, RequestError, UnknownKeyError
from tasnir_a2d2.cli.standard_output import checked_standard_output

# Listed here so that `a2d2 --help` imports none of them.
COMMANDS = {
    "demo": "Write a synthetic data set and run the main commands on it.",
    "info": "Show the scenes, cameras and modalities that are there.",
    "stats": "Count class pixels, instances and boxes, as tables or plots.",
    "check": "Read everything, and report broken, missing or misaligned data.",
    "convert": "Write the data in another format.",
    "project": "Put lidar and images together: overlays, depth maps, labelled clouds.",
    "visualize": "Look at the data in a 3D window, or draw it into a file.",
    "map": "Register a drive's lidar sweeps into a trajectory and a coloured map.",
    "calibrate": "Refine the calibration of the lidars, the lenses or the camera angles.",
    "train": "Train a segmentation network by a recipe.",
    "evaluate": "Score a network, or another tool's masks: IoU for each class, and mIoU.",
    "predict": "Write a network's masks and overlays, or blur what it finds.",
    "benchmark": "Fit calibration, NIR fusion and the CRF, and score each combination.",
    "download": "Fetch a chosen part of A2D2.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            with checked_standard_output():
                return super().main(*arguments, **options)
        except Error as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, RequestError | UnknownKeyError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tasnir-a2d2")
def main() -> None:
    """Read, convert and look at the A2D2 and TAS-NIR driving data sets."""
    atexit.register(gc.freeze)  # collecting every module's objects would only delay the exit
