"""The statistics of a whole dataset."""

from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

from devkit.a2d2.instances import INSTANCE_CLASSES
from devkit.arrays import Array
from devkit.catalog import modality_bits
from devkit.dataset import Dataset, as_dataset
from devkit.errors import Error, MissingError, RequestError
from devkit.taxonomy import IGNORE
from devkit.writing import outside
from tasnir_a2d2.jobs.survey import survey
from tasnir_a2d2.statistics.plots import Sheet
from tasnir_a2d2.statistics.tally import AZIMUTH_EDGES_DEG, DISTANCE_EDGES_M, Tally, tally_frame

_COUNTED = modality_bits(["label", "instances", "boxes"])
_ORIGINS = ("label", "instances", "derived_instances", "boxes")
_INSTANCE_NAMES: dict[object, str] = {number: name for name, number in INSTANCE_CLASSES.items()}


class UnreadFramesError(Error):
    """Some frames are broken. `statistics` has all the others, and lists these under `failed`."""

    def __init__(self, statistics: dict[str, Any]) -> None:
        super().__init__(statistics)
        self.statistics = statistics

    def __str__(self) -> str:
        failed = self.statistics["failed"]
        lines = [f"  {key}: {cause}" for key, cause in list(failed.items())[:20]]
        advice = "`a2d2 check` lists all broken frames, and --exclude leaves them out."
        return "\n".join([f"{len(failed):,} failed and were not counted:", *lines, advice])


def stats(
    dataset: Dataset,
    out: str | PathLike[str] | None = None,
    *,
    limit: int | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Class pixels, instances, and boxes by distance and azimuth, as plain JSON values.

    Pixels are counted in the dataset's view and classes. `out` is a .png, .svg or .pdf for the
    plots, or a folder for `stats.png` and `stats.json`; either needs the `viz-headless` extra. If
    frames are broken, an error is raised at the end, whose `statistics` has the rest.
    """
    dataset = as_dataset(dataset)
    if limit is not None and limit < 1:
        raise RequestError("limit must be 1 or more.")
    usable = dataset[dataset.source.catalog.modalities[dataset.rows] & _COUNTED != 0]
    if dataset and not usable:
        raise MissingError(f"None of the {len(dataset):,} frames has a label, instances or boxes.")
    sheet = None if out is None else Sheet(outside(dataset.source.roots, Path(out)))
    total = Tally()
    for _, tally in survey("stats", tally_frame, usable[:limit], workers):
        total.add(tally)
    statistics = {
        "frames": len(usable[:limit]) - len(total.failed),
        "skipped": len(dataset) - len(usable),
        "failed": dict(sorted(total.failed.items())),
        "frames_with": {origin: total.counts["frames"][origin] for origin in _ORIGINS},
        **_classes(dataset, total),
        "instances": {
            _INSTANCE_NAMES.get(number, f"class {number}"): count
            for number, count in _largest_first(total.counts["instances"])
        },
        **_boxes(total),
    }
    if sheet and statistics["frames"]:
        sheet.write(statistics)
    if total.failed:
        raise UnreadFramesError(statistics)
    return statistics


def _classes(dataset: Dataset, total: Tally) -> dict[str, Any]:
    """In id order, with those that never occur. Shares are of the pixels that are not ignored."""
    pixels, frames = total.counts["pixels"], total.counts["frames with class"]
    taxonomy = dataset.taxonomy if pixels else None
    labelled = max(1, pixels.total() - pixels[IGNORE])
    classes = {
        name: {
            "pixels": pixels[number],
            "share": pixels[number] / labelled,
            "frames": frames[number],
        }
        for number, name in enumerate(taxonomy.names if taxonomy else ())
    }
    name = taxonomy and taxonomy.name
    return {"taxonomy": name, "classes": classes, "ignored_pixels": pixels[IGNORE]}


def _boxes(total: Tally) -> dict[str, Any]:
    def histogram(name: str, category: object, edges: Array) -> list[int]:
        return [total.counts[name][category, place] for place in range(len(edges) - 1)]

    boxes = {
        category: {
            "count": count,
            "mean_distance_m": round(total.counts["millimetres"][category] / count / 1000, 3),
            "distances": histogram("distances", category, DISTANCE_EDGES_M),
            "azimuths": histogram("azimuths", category, AZIMUTH_EDGES_DEG),
        }
        for category, count in _largest_first(total.counts["boxes"])
    }
    return {
        "boxes": boxes,
        "distance_edges_m": DISTANCE_EDGES_M.tolist(),
        "azimuth_edges_deg": AZIMUTH_EDGES_DEG.tolist(),
    }


def _largest_first(counts: Counter[object]) -> list[tuple[object, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], str(item[0])))
