"""`a2d2 demo`."""

from pathlib import Path

import click


@click.command("demo")
@click.argument("folder", metavar="[DIR]", type=Path, default="demo")
@click.option("--baselines", is_flag=True, help="Also train and benchmark a small network.")
def command(folder: Path, baselines: bool) -> None:
    """Write a small SYNTHETIC data set into DIR (./demo), and run the main commands on it."""
    from tasnir_a2d2.commands.demo import demo

    results = demo(folder, baselines=baselines)
    click.echo("\nAll of this is synthetic. Have a look:")
    for path in results:
        click.echo(f"  {path}")
