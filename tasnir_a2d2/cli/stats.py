"""`a2d2 stats`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tasnir_a2d2.cli.options import dataset_options, workers_option

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset

_ORIGINS = {
    "label": "labels",
    "instances": "instance files",
    "derived_instances": "instances derived from the label (crowd regions are not counted)",
    "boxes": "boxes",
}


@click.command("stats")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option("-o", "--out", type=Path, help="Plot into a .png, .svg or .pdf, or into a folder.")
@workers_option
@dataset_options
def command(
    dataset: "Dataset", as_json: bool, out: Path | None, limit: int | None, workers: int | None
) -> None:
    """Count class pixels and instances, and boxes by distance and azimuth."""
    from tasnir_a2d2.commands.stats import UnreadFramesError, stats

    show = (lambda statistics: click.echo(json.dumps(statistics))) if as_json else _print_tables
    try:
        show(stats(dataset, out, limit=limit, workers=workers))
    except UnreadFramesError as error:
        show(error.statistics)
        raise


def _print_tables(statistics: dict[str, Any]) -> None:
    classes: list[tuple[str, ...]] = [
        (name, f"{entry['pixels']:,}", f"{entry['share']:.3%}", f"{entry['frames']:,}")
        for name, entry in statistics["classes"].items()
    ]
    if statistics["ignored_pixels"]:
        classes.append(("(ignored)", f"{statistics['ignored_pixels']:,}"))
    _print_table(["class", "pixels", "share", "frames"], classes)
    _print_table(
        ["class", "instances"], [(c, f"{n:,}") for c, n in statistics["instances"].items()]
    )
    boxes = [_box_row(name, entry, statistics) for name, entry in statistics["boxes"].items()]
    _print_table(["class", "boxes", "mean (m)", "distances (m)", "azimuths (degrees)"], boxes)
    parts = [f"{n:,} with {_ORIGINS[name]}" for name, n in statistics["frames_with"].items() if n]
    parts += [f"{statistics['skipped']:,} more skipped"] * bool(statistics["skipped"])
    click.echo(f"frames: {', '.join([format(statistics['frames'], ','), *parts])}")


def _box_row(name: str, entry: dict[str, Any], statistics: dict[str, Any]) -> tuple[str, ...]:
    distances = _extent(entry["distances"], statistics["distance_edges_m"])
    azimuths = _extent(entry["azimuths"], statistics["azimuth_edges_deg"])
    return name, f"{entry['count']:,}", f"{entry['mean_distance_m']:.1f}", distances, azimuths


def _extent(counts: list[int], edges: list[int]) -> str:
    used = [place for place, count in enumerate(counts) if count]
    return f"{edges[used[0]]} to {edges[used[-1] + 1]}" + "+" * (used[-1] == len(counts) - 1)


def _print_table(headers: list[str], rows: Sequence[tuple[str, ...]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    if rows:
        numbers = (Column(header, justify="right") for header in headers[1:])
        table = Table(headers[0], *numbers, box=box.SIMPLE, show_edge=False)
        for row in rows:
            table.add_row(*row)
        Console(markup=False, emoji=False, width=200).print(table, "")
