"""The options that several commands share, and their sections in `--help`."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from typing_extensions import override

import tasnir_a2d2 as ta
from devkit.errors import UnknownKeyError

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]
_SECTIONS = OWN, SELECTION, VIEWS, OPENING, RUNNING = (
    "Options", "Selecting frames", "Views", "Opening the data", "Running"
)  # fmt: skip


class SectionedCommand(click.Command):
    """A command whose help lists its own options first, and then the shared ones by topic."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        # A command's own option, such as the --seed of train, stands in for the shared one.
        own = {param.name for param in self.params if not isinstance(param, _SharedOption)}
        self.params = [
            p for p in self.params if not (isinstance(p, _SharedOption) and p.name in own)
        ]

    @override
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for title in _SECTIONS:
            rows = [o.get_help_record(ctx) for o in options if getattr(o, "section", OWN) == title]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(list(filter(None, rows)))


class _SharedOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


def shared_option(section: str, *names: str, **settings: Any) -> Decorator:
    """Declare an option as `click.option` does, for one section of the help."""
    return click.option(*names, cls=_SharedOption, section=section, **settings)


def combined(*decorators: Decorator) -> Decorator:
    """Join option decorators into one. The help lists the options in the given order."""
    return lambda callback: functools.reduce(lambda f, add: add(f), decorators[::-1], callback)


class WholeNumbers(click.ParamType):  # type: ignore[type-arg]  # generic only from click 8.4
    """The type of an option with `count` whole numbers, such as `960x604` for the name `WxH`."""

    def __init__(self, name: str, count: int) -> None:
        self.name, self._count = name, count

    @override
    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    @override
    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        parts = [part.strip() for part in re.split("[xX,\N{MULTIPLICATION SIGN}]", value)]
        if len(parts) != self._count or not all(part.isdecimal() for part in parts):
            self.fail(f"{value!r} is not of the form {self.name}.", param, ctx)
        return tuple(map(int, parts))


SIZE = WholeNumbers("WxH", 2)
SCENE_HELP = "Only this scene, such as 20181107_133258. Repeatable."
CAMERA_HELP = "Only this camera, such as front_center. Repeatable."
SPLIT_HELP = "Only this split: train, val, test, all, xmuda/test or FILE.toml/NAME."

out_folder = click.option(
    "-o", "--out", type=Path, metavar="DIR", required=True, help="A new folder, or one to resume."
)
workers_option = shared_option(
    RUNNING, "--workers", type=click.IntRange(1),
    help="The number of processes. [default: one per core]",
)  # fmt: skip
parallel_options = combined(
    workers_option,
    shared_option(RUNNING, "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
)
run_options = combined(
    parallel_options,
    shared_option(RUNNING, "--shard", metavar="I/N", help="Do part I of N, into a shared folder."),
)

_selection = functools.partial(shared_option, SELECTION)
_view = functools.partial(shared_option, VIEWS)
_opening = functools.partial(shared_option, OPENING)
_declare_dataset = combined(
    click.argument("sources", metavar="SRC...", nargs=-1, required=True),
    _selection("--scene", multiple=True, help=SCENE_HELP),
    _selection("--camera", multiple=True, help=CAMERA_HELP),
    _selection("--split", help=SPLIT_HELP),
    _selection("--key", multiple=True, help="Only this frame, as scene/camera/number. Repeatable."),
    _selection(
        "--keys", type=Path, metavar="FILE", help="Only the frames that this file or table lists."
    ),
    _selection(
        "--has",
        multiple=True,
        metavar="MODALITY",
        help="Only frames with image, nir, label, instances, lidar, boxes or bus. Repeatable.",
    ),
    _selection(
        "--where",
        multiple=True,
        metavar="EXPR",
        help="Only frames that meet this SQL condition on the columns of `a2d2 table`, such as "
        '"nearest_pedestrian_m < 15". Repeatable.',
    ),
    _selection(
        "--exclude",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        multiple=True,
        metavar="REPORT.json",
        help="Leave out the frames with errors in this report of `a2d2 check`. Repeatable.",
    ),
    _selection("--start", type=float, help="Start this many seconds after a scene's first image."),
    _selection("--end", type=float, help="End before this time, in seconds as for --start."),
    _selection("--every", type=click.IntRange(1), metavar="N", help="Take one frame in N."),
    _selection("--random", type=click.IntRange(1), metavar="N", help="Take N frames at random."),
    _selection("--seed", type=int, help="The seed of --random. [default: 0]"),
    _selection("--limit", type=click.IntRange(1), help="Take at most this many usable frames."),
    _view("--undistort", is_flag=True, help="Remove lens distortion."),
    _view(
        "--crop",
        type=WholeNumbers("LEFT,TOP,W,H", 4),
        help="Crop to these pixels, after --undistort and before --size.",
    ),
    _view("--size", type=SIZE, help="Resize to this size, such as 960x604."),
    _view("--taxonomy", help="Use other classes: a2d2-18, cityscapes, ... or a TOML file."),
    _opening("--classes", help="An image folder's classes: a,b,c in id order, or a taxonomy."),
    _opening(
        "--stored",
        type=click.Choice(["raw", "undistorted"]),
        help="Whether A2D2's image files have lens distortion. Needed only if yours were changed.",
    ),
    _opening("--calibration", type=Path, metavar="FILE", help="Use this cams_lidars.json."),
)


def dataset_options(*passed_on: str) -> Decorator:
    """Declare SRC with the selection, view and opening options.

    Args:
        *passed_on: The options that the command receives instead of having them applied: `limit`
            if it counts only usable frames, and `split` if it chooses the split itself.

    Returns:
        A decorator that opens the data, and passes it to the command as `dataset`.
    """

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def with_dataset(**options: Any) -> None:
            passed = {name: options[name] for name in passed_on}
            options |= dict.fromkeys(passed_on)
            dataset = _viewed(_selected(_opened(options), options), options)
            dataset = _sampled(_filtered(dataset, options), options, passed)
            callback(dataset=dataset[: options.pop("limit")], **passed, **options)

        return _declare_dataset(with_dataset)

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Keep the options that the user typed, so that only the library defines defaults."""
    return {name: v for name, v in options.items() if not (v is None or v is False or v == ())}


def print_report(job: Callable[[], "ta.Report"]) -> None:
    """Run a job and print its report, even if frames failed."""
    try:
        click.echo(job())
    except ta.FramesFailedError as error:
        click.echo(error.report)
        raise


def _opened(options: dict[str, Any]) -> "ta.Dataset":
    """Open the data, and remove the opening options from `options`."""
    classes = options.pop("classes")
    if classes and "," in classes:
        classes = [name.strip() for name in classes.split(",")]
    settings = {name: options.pop(name) for name in ("calibration", "stored")}
    return ta.open(*options.pop("sources"), classes=classes, **settings)


def _selected(dataset: "ta.Dataset", options: dict[str, Any]) -> "ta.Dataset":
    """Select the frames, and remove the selection options from `options`."""
    from devkit.core.key_files import read_keys

    if (path := options.pop("keys")) is not None:  # read here, so that a bucket is listed in part
        options["key"] = (*options["key"], *read_keys(path))
    options["has"] = tuple(n.strip().lower() for text in options["has"] for n in text.split(","))
    names = "scene", "camera", "split", "key", "has", "start", "end"
    try:
        dataset = dataset.select(**given({name: options.pop(name) for name in names}))
    except UnknownKeyError as error:
        raise UnknownKeyError(f"{error}{f' Check the keys in {path}.' * bool(path)}") from None
    for path in options.pop("exclude"):
        dataset = ta.CheckReport.load(path).usable_frames(dataset)
    return dataset


def _filtered(dataset: "ta.Dataset", options: dict[str, Any]) -> "ta.Dataset":
    """Apply and remove `--where`. It follows the views, whose pixels and classes it describes."""
    if not (conditions := options.pop("where")):
        return dataset
    from devkit.core.table.frame_table import FrameTable

    for condition in conditions:
        table = FrameTable(dataset, options.get("workers") or None, options.get("scheduler"))
        dataset = dataset[table.matching(condition)]
    return dataset


def _sampled(
    dataset: "ta.Dataset", options: dict[str, Any], passed: dict[str, Any]
) -> "ta.Dataset":
    """Apply and remove `--every` and `--random`, in each split if the command chooses the split."""
    from devkit.core.splits import EVERY_FRAME, scheme_and_name

    params = click.get_current_context().command.params
    is_shared = any(isinstance(p, _SharedOption) and p.name == "seed" for p in params)
    seed = options.pop("seed") if is_shared else options["seed"]
    if not (counts := given({name: options.pop(name) for name in ("every", "random")})):
        return dataset
    parts = [dataset]
    if (split := passed.get("split", EVERY_FRAME)) != EVERY_FRAME:
        parts = list(dataset.splits(split and scheme_and_name(split)[0]).values())
        parts.append(dataset.select(exclude=[key for part in parts for key in part.keys()]))  # noqa: SIM118
    taken = (part.select(**counts, seed=seed or 0) for part in parts)
    return dataset.select(key=[key for part in taken for key in part.keys()])  # noqa: SIM118


def _viewed(dataset: "ta.Dataset", options: dict[str, Any]) -> "ta.Dataset":
    """Apply the views, and remove their options from `options`."""
    if options.pop("undistort"):
        dataset = dataset.undistorted()
    if crop := options.pop("crop"):
        dataset = dataset.cropped(left=crop[0], top=crop[1], width=crop[2], height=crop[3])
    if size := options.pop("size"):
        dataset = dataset.resized(width=size[0], height=size[1])
    return dataset.relabeled(taxonomy) if (taxonomy := options.pop("taxonomy")) else dataset
