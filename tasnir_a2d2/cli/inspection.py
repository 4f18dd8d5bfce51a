"""The commands that describe the data: `info`, `table`, `stats` and `check`."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import tasnir_a2d2 as ta
from devkit.writing import atomic, require_outside
from tasnir_a2d2.cli.options import SectionedCommand, dataset_options, parallel_options

_FINDINGS_PER_KIND = 10
_INPUT_NAMES = {
    "label": "labels",
    "instances": "instance files",
    "derived_instances": "instances derived from the label (crowd regions are not counted)",
    "boxes": "boxes",
    "nir": "NIR",
}


@click.command(cls=SectionedCommand)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@dataset_options()
def info(dataset: "ta.Dataset", as_json: bool) -> None:
    """Show the scenes, cameras, modalities and splits of the data."""
    summary = ta.info(dataset)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _print_counts(summary)
        click.echo("\n".join(_summary_lines(summary)))


def _print_counts(summary: dict[str, Any]) -> None:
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


def _summary_lines(summary: dict[str, Any]) -> list[str]:
    """Return the lines that `info` prints below its table."""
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


@click.command(cls=SectionedCommand)
@click.option(
    "-o", "--out", type=Path, metavar="FILE",
    help="A .parquet or .csv file, or a .txt file for the keys alone. [default: print CSV]",
)  # fmt: skip
@click.option(
    "--columns", multiple=True, metavar="A,B",
    help="Only these columns, such as brightness,share_*. Repeatable. [default: all]",
)  # fmt: skip
@click.option("--list-columns", is_flag=True, help="Only print the names of the columns.")
@parallel_options
@dataset_options()
def table(
    dataset: "ta.Dataset",
    out: Path | None,
    columns: tuple[str, ...],
    list_columns: bool,
    **options: Any,
) -> None:
    """Describe each frame in one row, with its class shares, boxes, bus signals and more.

    The values are cached, and --where selects frames by them. Each file that this command writes
    also saves the selection: --keys FILE repeats it.
    """  # noqa: DOC501 (this is the help text)
    from devkit.core.table.frame_table import FrameTable
    from tasnir_a2d2.commands.table import IncompleteTableError, as_csv

    def show(frames: Any) -> None:
        click.echo(f"Wrote {len(frames):,} frames to {out}\n" if out else as_csv(frames), nl=False)

    if list_columns:
        click.echo("\n".join(FrameTable(dataset, **options).all_names()))
        return
    names = [name for text in columns for name in text.split(",") if name.strip()]
    try:
        show(ta.table(dataset, out, columns=names or None, **options))
    except IncompleteTableError as error:
        show(error.table)
        raise


@click.command(cls=SectionedCommand)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option("-o", "--out", type=Path, help="Plot into a .png, .svg or .pdf, or into a folder.")
@parallel_options
@dataset_options("limit")
def stats(dataset: "ta.Dataset", as_json: bool, out: Path | None, **options: Any) -> None:
    """Count class pixels, instances and boxes, and give the distribution of NDVI and EVI."""
    from tasnir_a2d2.commands.stats import UnreadFramesError

    show = (lambda statistics: click.echo(json.dumps(statistics))) if as_json else _print_statistics
    try:
        show(ta.stats(dataset, out, **options))
    except UnreadFramesError as error:
        show(error.statistics)
        raise


def _print_statistics(statistics: dict[str, Any]) -> None:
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
    indices = [
        (name.upper(), *(f"{x:z.2f}" for x in (e["mean"], e["std"], *e["percentiles"].values())))
        for name, e in statistics["vegetation"].items()
    ]
    _print_table(["index", "mean", "std", "5%", "25%", "median", "75%", "95%"], indices)
    parts = [
        f"{n:,} with {_INPUT_NAMES[name]}" for name, n in statistics["frames_with"].items() if n
    ]
    parts += [f"{statistics['skipped']:,} skipped for lack of annotations"] * bool(
        statistics["skipped"]
    )
    click.echo(f"frames: {', '.join([format(statistics['frames'], ','), *parts])}")


def _box_row(name: str, entry: dict[str, Any], statistics: dict[str, Any]) -> tuple[str, ...]:
    distances = _extent(entry["distances"], statistics["distance_edges_m"])
    azimuths = _extent(entry["azimuths"], statistics["azimuth_edges_deg"])
    return name, f"{entry['count']:,}", f"{entry['mean_distance_m']:.1f}", distances, azimuths


def _extent(counts: list[int], edges: list[int]) -> str:
    """Format the range of a histogram's non-empty bins. A plus marks the open last bin."""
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


@click.command(cls=SectionedCommand)
@click.option("--json", "as_json", is_flag=True, help="Print every finding as JSON.")
@click.option(
    "-o", "--out", type=click.Path(dir_okay=False, path_type=Path), metavar="REPORT.json",
    help="Also save the JSON, for --exclude.",
)  # fmt: skip
@parallel_options
@dataset_options()
def check(dataset: "ta.Dataset", as_json: bool, out: Path | None, **options: Any) -> None:
    """Read every file, and report what is broken, missing, inconsistent or misaligned.

    The exit status is 1 if there are errors. Files that were not downloaded give only warnings.
    """
    # The file is tried before the long check, and saved before printing can hit a closed pipe.
    with atomic(require_outside(dataset.roots, out)) if out else nullcontext() as path:
        if path:
            path.touch()
        report = ta.check(dataset, **options)
        text = json.dumps(report.as_json(), indent=2)
        if path:
            path.write_text(text + "\n")
    click.echo(text if as_json else "\n".join(_report_lines(report)))
    if report.errors:
        sys.exit(1)


def _report_lines(report: "ta.CheckReport") -> Iterator[str]:
    """Yield the lines of a check report. Errors come last, so that they stay on the screen."""
    yield from report.notes
    seen: Counter[str] = Counter()
    for finding in sorted(report.findings, key=lambda finding: finding.severity == "error"):
        seen[kind := f"{finding.severity}s [{finding.kind}]"] += 1
        if seen[kind] <= _FINDINGS_PER_KIND:
            yield str(finding)
    for kind, count in seen.items():
        if count > _FINDINGS_PER_KIND:
            yield f"... and {count - _FINDINGS_PER_KIND:,} more {kind}; --json lists all"
    for modality, states in report.alignment.items():
        yield f"{modality} against image: " + ", ".join(f"{n:,} {s}" for s, n in states.items())
    cameras: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, images in report.stored.items():
        scene, camera = key.split("/")
        cameras[scene, images.measured].append(camera)
    for (scene, measured), names in cameras.items():
        yield f"{scene} images against lidar: {measured} ({', '.join(names)})"
    yield str(report)
