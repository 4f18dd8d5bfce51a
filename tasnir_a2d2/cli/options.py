"""Options that mean the same in every command."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset
    from tasnir_a2d2.jobs import Report

Command = Callable[..., None]


class WholeNumbers(click.ParamType):  # type: ignore[type-arg]  # generic only from click 8.4
    """Such as `960x604`, for the name `WxH`."""

    def __init__(self, name: str, count: int) -> None:
        self.name, self._count = name, count

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        parts = [part.strip() for part in re.split("[xX,\N{MULTIPLICATION SIGN}]", value)]
        if len(parts) != self._count or not all(part.isdecimal() for part in parts):
            self.fail(f"{value!r} is not of the form {self.name}.", param, ctx)
        return tuple(map(int, parts))


SIZE, CROP = WholeNumbers("WxH", 2), WholeNumbers("LEFT,TOP,W,H", 4)
_DATASET_OPTIONS = [
    click.argument("sources", metavar="SRC...", nargs=-1, required=True),
    click.option("--scene", multiple=True, help="Such as 20181107_133258. Repeatable."),
    click.option("--camera", multiple=True, help="Such as front_center. Repeatable."),
    click.option("--split", help="train, val, test or all; also xmuda/test or FILE.toml/NAME."),
    click.option("--key", multiple=True, help="One frame, as scene/camera/number. Repeatable."),
    click.option(
        "--exclude",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        multiple=True,
        metavar="REPORT.json",
        help="Leave out the frames with errors, as `a2d2 check --json` listed them. Repeatable.",
    ),
    click.option("--start", type=float, help="Seconds from the drive's earliest image."),
    click.option("--end", type=float, help="Likewise, exclusive."),
    click.option("--limit", type=click.IntRange(1), help="At most this many usable frames."),
    click.option("--undistort", is_flag=True, help="Remove lens distortion."),
    click.option("--crop", type=CROP, help="In pixels, after --undistort and before --size."),
    click.option("--size", type=SIZE, help="Resize, such as 960x604."),
    click.option("--taxonomy", help="Relabel: a2d2-18, cityscapes, ... or a TOML file."),
    click.option("--classes", help="An image folder's classes: a,b,c in id order, or a taxonomy."),
    click.option(
        "--stored",
        type=click.Choice(["raw", "undistorted"]),
        help="What the pictures are, if not as published.",
    ),
    click.option(
        "--calibration", type=Path, metavar="FILE", help="cams_lidars.json, if elsewhere."
    ),
]

color_option = click.option(
    "--color",
    type=click.Choice(["depth", "reflectance", "sensor", "class", "image"]),
    help="What colours the points.",
)
out_folder = click.option(
    "-o", "--out", type=Path, metavar="DIR", required=True, help="A new folder, or one to resume."
)
workers_option = click.option(
    "--workers", type=click.IntRange(1), help="Processes. [default: one per core]"
)
_RUN_OPTIONS = [
    workers_option,
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead."),
    click.option("--shard", metavar="I/N", help="Do one of N shares, all into the same folder."),
]


def run_options(command: Command) -> Command:
    """Declare where a job runs."""
    return functools.reduce(lambda f, add: add(f), reversed(_RUN_OPTIONS), command)


def dataset_options(command: Command) -> Command:
    """Declare SRC with the selection and view options, and pass the `dataset` that they give.

    A command that takes `limit` applies it itself, after it has dropped the frames of no use.
    """

    @functools.wraps(command)
    def with_dataset(**options: Any) -> None:
        dataset = _viewed(_selected(_opened(options), options), options)
        if "limit" not in inspect.signature(command).parameters:
            dataset = dataset[: options.pop("limit")]
        command(dataset=dataset, **options)

    return functools.reduce(lambda f, add: add(f), reversed(_DATASET_OPTIONS), with_dataset)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user typed, so that defaults live in the library alone."""
    return {name: v for name, v in options.items() if not (v is None or v is False or v == ())}


def print_report(job: Callable[[], "Report"]) -> None:
    """Run a job and print its result, even if frames failed."""
    from tasnir_a2d2.jobs import FramesFailedError

    try:
        click.echo(job())
    except FramesFailedError as error:
        click.echo(error.report)
        raise


def _opened(options: dict[str, Any]) -> "Dataset":
    from devkit import datasets as opening

    classes = options.pop("classes")
    if classes and "," in classes:
        classes = [name.strip() for name in classes.split(",")]
    how = {name: options.pop(name) for name in ("calibration", "stored")}
    return opening.open(*options.pop("sources"), classes=classes, **how)


def _selected(dataset: "Dataset", options: dict[str, Any]) -> "Dataset":
    names = "scene", "camera", "split", "key", "start", "end"
    dataset = dataset.select(**given({name: options.pop(name) for name in names}))
    for path in options.pop("exclude"):
        from tasnir_a2d2.checks.findings import CheckReport

        dataset = CheckReport.load(path).usable_frames(dataset)
    return dataset


def _viewed(dataset: "Dataset", options: dict[str, Any]) -> "Dataset":
    if options.pop("undistort"):
        dataset = dataset.undistorted()
    if crop := options.pop("crop"):
        dataset = dataset.cropped(left=crop[0], top=crop[1], width=crop[2], height=crop[3])
    if size := options.pop("size"):
        dataset = dataset.resized(width=size[0], height=size[1])
    return dataset.relabeled(taxonomy) if (taxonomy := options.pop("taxonomy")) else dataset
