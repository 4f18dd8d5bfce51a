"""`a2d2 info`."""

import json
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.options import dataset_options

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset


@click.command("info")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@dataset_options
def command(dataset: "Dataset", as_json: bool) -> None:
    """Show the scenes, cameras, modalities and splits that are there."""
    from tasnir_a2d2.commands.info import info

    summary = info(dataset)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _print_table(summary)
        click.echo("\n".join(_facts(summary)))


def _print_table(summary: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from tasnir_a2d2.commands.info import count_table

    header, *rows, totals = count_table(summary)
    table = Table(box=box.SIMPLE, show_footer=True, show_edge=False, padding=0)
    for place, (name, total) in enumerate(zip(header, totals, strict=True)):
        table.add_column(name, total, justify="left" if place < header.index("frames") else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, width=200).print(table)  # wide, so that nothing is cut


def _facts(summary: dict[str, Any]) -> list[str]:
    taxonomy = summary["taxonomy"]
    calibration = (
        "found" if summary["calibration"] else "none; lidar geometry needs cams_lidars.json"
    )
    facts = {
        "drives": ", ".join(summary["drives"]),
        "splits": ", ".join(f"{name} {count:,}" for name, count in summary["splits"].items()),
        "classes": taxonomy and f"{len(taxonomy['classes'])} ({taxonomy['name']})",
        "calibration": summary["scenes"] and calibration,
    }
    return ["", *(f"{name}: {text}" for name, text in facts.items() if text), *summary["notes"]]
