"""The `browse` command."""

from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from tasnir_a2d2.cli.evaluation import prediction_options
from tasnir_a2d2.cli.options import SectionedCommand, dataset_options, given, workers_option


@click.command(cls=SectionedCommand)
@click.option("--port", type=click.IntRange(0, 65535), help="The port. [default: a free one]")
@click.option("--no-open", is_flag=True, help="Only print the address, as on a remote machine.")
@click.option("--predictions", type=Path, metavar="PATH", help="Score these, and draw the errors.")
@prediction_options
@click.option("--median-scaling", is_flag=True, help="depth: scale each frame to the true median.")
@click.option(
    "--report", type=Path, metavar="REPORT.json", help="Show this report of `a2d2 check`."
)
@workers_option
@dataset_options()
def browse(dataset: "ta.Dataset", no_open: bool, **options: Any) -> None:
    """Open a web page that filters the frames and shows them with their annotations.

    The page's address is printed. It holds a secret token, and works only on this machine or
    through an SSH tunnel. Ctrl-C stops the server.
    """
    with ta.browse(dataset, open=False, wait=False, **given(options)) as browser:
        click.echo(browser.url)
        click.echo("Ctrl-C stops the server.", err=True)
        if not no_open:
            browser.open()
        browser.wait()
