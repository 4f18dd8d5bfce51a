"""`a2d2 check`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tasnir_a2d2.cli.options import dataset_options, workers_option

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset
    from tasnir_a2d2.checks.findings import CheckReport

_SHOWN_OF_A_KIND = 10


@click.command("check")
@click.option("--json", "as_json", is_flag=True, help="Print every finding as JSON.")
@click.option(
    "-o", "--out", type=click.Path(dir_okay=False, path_type=Path), metavar="REPORT.json",
    help="Also save the JSON, for --exclude.",
)  # fmt: skip
@workers_option
@dataset_options
def command(dataset: "Dataset", as_json: bool, out: Path | None, workers: int | None) -> None:
    """Read every file, and report what is broken, missing, inconsistent or misaligned.

    The exit status is 1 if there are errors. Files that were not downloaded give only warnings.
    """
    from devkit.writing import atomic, outside
    from tasnir_a2d2.commands.check import check

    # A path that cannot be written shows before the work, and a closed pipe loses no report.
    with atomic(outside(dataset.roots, out)) if out else nullcontext() as path:
        if path:
            path.touch()
        report = check(dataset, workers=workers)
        text = json.dumps(report.as_json(), indent=2)
        if path:
            path.write_text(text + "\n")
    click.echo(text if as_json else "\n".join(_lines(report)))
    if report.errors:
        raise SystemExit(1)


def _lines(report: "CheckReport") -> Iterator[str]:
    """Errors come last, where a terminal leaves them in sight."""
    yield from report.notes
    seen: Counter[str] = Counter()
    for finding in sorted(report.findings, key=lambda finding: finding.severity == "error"):
        seen[kind := f"{finding.severity}s [{finding.kind}]"] += 1
        if seen[kind] <= _SHOWN_OF_A_KIND:
            yield str(finding)
    for kind, count in seen.items():
        if count > _SHOWN_OF_A_KIND:
            yield f"... and {count - _SHOWN_OF_A_KIND:,} more {kind}; --json lists all"
    for modality, states in report.alignment.items():
        yield f"{modality} against image: " + ", ".join(f"{n:,} {s}" for s, n in states.items())
    cameras: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, images in report.stored.items():
        scene, camera = key.split("/")
        cameras[scene, images.measured].append(camera)
    for (scene, measured), names in cameras.items():
        yield f"{scene} images against lidar: {measured} ({', '.join(names)})"
    yield str(report)
