"""The `export-model` command."""

from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.network_options import trust_option


@click.command("export-model")
@click.argument("run", type=Path)
@click.option(
    "-o", "--out", type=Path, metavar="FILE.onnx", required=True, help="The file to write."
)
@click.option("--int8", metavar="SRC", help="Quantise on frames of SRC, and report the loss.")
@trust_option
def export_model(run: Path, out: Path, **options: Any) -> None:
    """Write the network of a training run as one ONNX file, for any image size.

    evaluate, predict and benchmark take the file as --checkpoint, and then need no torch.
    """
    click.echo(ta.export_model(run, out, **options))
