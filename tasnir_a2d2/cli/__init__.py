"""The `a2d2` command. Each subcommand parses its options, calls the library and prints.

A subcommand's module is imported only when it is used, and imports the library only when it runs.
"""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

import click

from devkit.errors import Error, RequestError, UnknownKeyError
from devkit.writing import WriteError

# The module and the summary of each command. With them, `a2d2 --help` imports no command.
_COMMANDS = {
    "demo": ("outputs", "Write a synthetic data set and run the main commands on it."),
    "info": ("inspection", "Show the scenes, cameras and modalities of the data."),
    "browse": ("browsing", "Browse, filter and inspect the frames in a web page."),
    "table": ("inspection", "Describe each frame in one row of a table, or save a selection."),
    "stats": ("inspection", "Count class pixels, instances and boxes; describe NDVI and EVI."),
    "check": ("inspection", "Read everything, and report broken, missing or misaligned data."),
    "convert": ("exporting", "Write the data in another format."),
    "project": ("outputs", "Project lidar into images: overlays, depth maps, labelled clouds."),
    "visualize": ("viewing", "Look at the data in a 3D window, or draw it into a file."),
    "map": ("mapping", "Register a drive's lidar sweeps into a trajectory and a coloured map."),
    "calibrate": ("mapping", "Calibrate the lidars, lenses, camera angles or a NIR camera."),
    "train": ("training", "Train a segmentation network from a recipe."),
    "evaluate": ("evaluation", "Score masks, points, depth, boxes or instances, or a network."),
    "predict": ("networks", "Write a network's masks and overlays, or blur what it finds."),
    "benchmark": ("networks", "Fit calibration, NIR fusion and the CRF; score each combination."),
    "export-model": ("deployment", "Write a network as one ONNX file, optionally in int8."),
    "download": ("download", "Download a chosen part of A2D2."),
}


def load_command(name: str) -> click.Command:
    """Import the subcommand with this name."""
    module = import_module(f"{__name__}.{_COMMANDS[name][0]}")
    command: click.Command = getattr(module, name.replace("-", "_"))
    return command


class _LazyCommands(click.Group):
    """A group that imports its commands on demand, and prints our errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            with _checked_standard_output():
                return super().main(*arguments, **options)
        except Error as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, RequestError | UnknownKeyError) else 1)


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tasnir-a2d2")
def main() -> None:
    """Read, convert and look at the A2D2 and TAS-NIR driving data sets."""
    atexit.register(gc.freeze)  # collecting every module's objects would only delay the exit


@contextmanager
def _checked_standard_output() -> Iterator[None]:
    """Raise `WriteError` if standard output is a file that cannot take all that is printed."""
    original = sys.__stdout__
    if original is None or original is not sys.stdout or original.isatty():
        yield
        return
    original.flush()
    # The buffer retries a partial write. Under PYTHONUNBUFFERED, Python would drop the rest.
    buffer = io.BufferedWriter(_CheckedOutputFile(original.fileno(), "w", closefd=False))
    stream = io.TextIOWrapper(buffer, original.encoding, original.errors, line_buffering=True)
    with redirect_stdout(stream):
        yield


class _CheckedOutputFile(io.FileIO):
    """The file behind standard output, which turns a failed write into `WriteError`."""

    _has_failed = False

    def write(self, content: Any) -> int:
        if self._has_failed:  # the buffer tries again when it is closed
            return len(content)
        try:
            return super().write(content)
        except OSError as error:
            self._has_failed = True
            if isinstance(error, BrokenPipeError):  # as after `| head`; click then exits quietly
                raise
            raise WriteError(f"Standard output cannot be written: {error.strerror}") from error
