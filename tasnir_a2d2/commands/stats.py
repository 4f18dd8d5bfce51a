"""The `stats` command, which sums up the cached records of the table over a dataset."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from devkit.arrays import Array
from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.core.table import measures
from devkit.core.table.columns import class_pixels
from devkit.core.table.frame_table import describe_failures, errors_by_key
from devkit.core.table.measures import INDEX_BINS_PER_UNIT, INDEX_RANGES, Measure
from devkit.core.table.records import Records, fill
from devkit.core.taxonomy import IGNORE
from devkit.datasets.a2d2.instances import INSTANCE_CLASSES
from devkit.datasets.a2d2.objects import OBJECTS
from devkit.errors import Error, MissingError, RequestError
from devkit.forking import polars_would_hang, run_with_polars
from devkit.writing import require_outside
from tasnir_a2d2.draw.plots import StatisticsSheet

_MEASURES = measures.LABEL, OBJECTS, measures.BOXES, measures.VEGETATION
_PERCENTILES = 5, 25, 50, 75, 95
_DISTANCE_EDGES_M = np.arange(0, 151, 5)
_AZIMUTH_EDGES_DEG = np.arange(-180, 181, 2)
_INSTANCE_NAMES: dict[int, str] = {number: name for name, number in INSTANCE_CLASSES.items()}


class UnreadFramesError(Error):
    """The error of `stats` when some frames are broken.

    Attributes:
        statistics: The counts of all other frames. It lists the broken ones under `failed`.
    """

    def __init__(self, statistics: dict[str, Any]) -> None:
        super().__init__(statistics)
        self.statistics = statistics

    def __str__(self) -> str:
        return describe_failures(self.statistics["failed"], "not counted")


def stats(
    dataset: Dataset,
    out: str | PathLike[str] | None = None,
    *,
    limit: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Count class pixels, instances and boxes, and give the distribution of NDVI and EVI.

    Pixels are counted in the dataset's view and classes. Distances in metres and azimuths in
    degrees are those of each box's centre, in the camera's x-y plane, with left positive.
    Each frame's counts share the cache of `Dataset.table`.

    Args:
        dataset: The frames to count, or one sample.
        out: A .png, .svg or .pdf file for the plots, or a folder for `stats.png` and `stats.json`.
            Either needs the `viz-headless` extra.
        limit: The highest number of frames to count.
        workers: The number of processes, by default one for each core.
        scheduler: The address of a Dask scheduler, whose workers then read the frames.

    Returns:
        Plain JSON values, with the counts under `classes`, `instances`, `boxes` and `vegetation`.

    Raises:
        MissingError: No frame has a label, instances, boxes or NIR, or `out` needs the extra.
        RequestError: An argument is invalid, or `out` lies inside the data.
        UnreadFramesError: Some frames are broken. This `ta.Error` is raised at the end, and its
            `statistics` holds the result for the other frames.
    """
    dataset = as_dataset(dataset)
    if polars_would_hang():
        return run_with_polars(partial(stats, dataset, out, limit=limit, workers=1))
    if limit is not None and limit < 1:
        raise RequestError("limit must be 1 or more.")
    usable = require_frames(dataset)[dataset.has("label", "instances", "boxes", "nir")]
    if not usable:
        raise MissingError(
            f"None of the {len(dataset):,} frames has a label, instances, boxes or NIR."
        )
    sheet = None if out is None else StatisticsSheet(require_outside(dataset.roots, Path(out)))
    taken = usable[:limit]
    errors = fill(taken, _MEASURES, workers=workers, scheduler=scheduler, title="stats")
    counted = taken[~np.isin(taken.rows, list(errors))]
    objects = _records(counted, OBJECTS, origin=pl.String(), classes=pl.List(pl.Int64))
    origins = Counter(objects["origin"])
    statistics = {
        "frames": len(counted),
        "skipped": len(dataset) - len(usable),
        "failed": errors_by_key(dataset, errors),
        "frames_with": {
            "label": int(counted.has("label").sum()),
            "instances": origins["instances"],
            "derived_instances": origins["derived_instances"],
            "boxes": int(counted.has("boxes").sum()),
            "nir": int(counted.has("nir").sum()),
        },
        **_classes(counted[counted.has("label")]),
        "instances": {
            _INSTANCE_NAMES.get(number, f"class {number}"): count
            for number, count in _largest_first(_items(objects["classes"]))
        },
        **_boxes(counted),
        "vegetation": {name: found for name in INDEX_RANGES if (found := _index(counted, name))},
    }
    if sheet and counted:
        sheet.write(statistics)
    if errors:
        raise UnreadFramesError(statistics)
    return statistics


def _records(dataset: Dataset, measure: Measure, **types: pl.DataType) -> pl.DataFrame:
    """Get fields of the frames' records, in key order, so that sums are always rounded alike."""
    fields = (pl.col(name).cast(kind) for name, kind in types.items())
    return Records.of(dataset, measure).select(np.sort(dataset.rows), *fields).drop_nulls()


def _items(lists: pl.Series) -> pl.Series:
    return lists.filter(lists.list.len() > 0).explode()


def _classes(labelled: Dataset) -> dict[str, Any]:
    """Summarise each class in id order, even if absent. Shares leave out the ignored pixels."""
    if not labelled:
        return {"taxonomy": None, "classes": {}, "ignored_pixels": 0}
    names = labelled.taxonomy.names
    columns = (class_pixels(labelled, n).alias(str(n)) for n in (*range(len(names)), IGNORE))
    counts = Records.of(labelled, measures.LABEL).select(labelled.rows, *columns)
    *pixels, ignored = counts.sum().row(0)
    frames = counts.select(pl.all() > 0).sum().row(0)
    classes = {
        name: {"pixels": pixels[n], "share": pixels[n] / max(1, sum(pixels)), "frames": frames[n]}
        for n, name in enumerate(names)
    }
    return {"taxonomy": labelled.taxonomy.name, "classes": classes, "ignored_pixels": ignored}


def _boxes(dataset: Dataset) -> dict[str, Any]:
    numbers = pl.List(pl.Float64)
    lists = _records(
        dataset,
        measures.BOXES,
        categories=pl.List(pl.String),
        distances_m=numbers,
        azimuths_deg=numbers,
    )
    categories, distances, azimuths = map(_items, lists)
    boxes = {}
    for category, count in _largest_first(categories):
        own = categories == category
        boxes[category] = {
            "count": count,
            "mean_distance_m": round(float(distances.filter(own).to_numpy().mean()), 3),
            "distances": _histogram(distances.filter(own), _DISTANCE_EDGES_M),
            "azimuths": _histogram(azimuths.filter(own), _AZIMUTH_EDGES_DEG),
        }
    return {
        "boxes": boxes,
        "distance_edges_m": _DISTANCE_EDGES_M.tolist(),
        "azimuth_edges_deg": _AZIMUTH_EDGES_DEG.tolist(),
    }


def _histogram(values: pl.Series, edges: Array) -> list[int]:
    """Count the values in each bin. The last bin includes all larger values."""
    return list(np.histogram(values.to_numpy().clip(max=edges[-1]), edges)[0].tolist())


def _index(dataset: Dataset, name: str) -> dict[str, Any] | None:
    """Describe a vegetation index over all pixels that have NIR, or return None without any."""
    low, high = INDEX_RANGES[name]
    edges = np.linspace(low, high, round((high - low) * INDEX_BINS_PER_UNIT) + 1).round(2)
    types: dict[str, pl.DataType] = {
        "nir_pixels": pl.Int64(),
        name: pl.Float64(),
        f"{name}_deviation": pl.Float64(),
        f"{name}_histogram": pl.List(pl.Int64),
    }
    if (frames := _records(dataset, measures.VEGETATION, **types)).is_empty():
        return None
    pixels, means, deviations = (column.to_numpy() for column in frames.get_columns()[:3])
    counts = _items(frames[f"{name}_histogram"]).to_numpy().reshape(len(frames), -1).sum(axis=0)
    mean = np.average(means, weights=pixels)
    variance = np.average(deviations**2 + (means - mean) ** 2, weights=pixels)
    below = 100 * np.concatenate([[0], counts.cumsum()]) / counts.sum()
    return {
        "pixels": int(pixels.sum()),
        "mean": round(float(mean), 6),
        "std": round(float(np.sqrt(variance)), 6),
        "percentiles": {str(p): round(float(np.interp(p, below, edges)), 3) for p in _PERCENTILES},
        "histogram": counts.tolist(),
        "edges": edges.tolist(),
    }


def _largest_first(values: Iterable[Any]) -> list[tuple[Any, int]]:
    return sorted(Counter(values).items(), key=lambda item: (-item[1], str(item[0])))
