"""The statistics on one sheet, after Figures 6 and 7 of the A2D2 paper."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from devkit.errors import RequestError
from devkit.writing import atomic
from tasnir_a2d2.draw.plots import new_figure

_PICTURES = (".png", ".svg", ".pdf")
_CURVES = 4
_ROW_INCHES = 3.6


class Sheet:
    """Made before the data is read, so that a wrong name or a missing extra shows at once."""

    def __init__(self, out: Path) -> None:
        is_folder = out.is_dir() or not out.suffix
        if not is_folder and out.suffix.lower() not in _PICTURES:
            raise RequestError(f"{out} is neither a folder nor a {', '.join(_PICTURES)} file.")
        self._picture = out / "stats.png" if is_folder else out
        self._json = out / "stats.json" if is_folder else None
        self._figure = new_figure(13, _ROW_INCHES)

    def write(self, statistics: dict[str, Any]) -> None:
        _draw(self._figure, statistics)
        with atomic(self._picture) as path:
            self._figure.savefig(path)
        if self._json:
            with atomic(self._json) as path:
                path.write_text(json.dumps(statistics) + "\n")


def _draw(figure: Any, statistics: dict[str, Any]) -> None:
    boxes = statistics["boxes"]
    bars = {
        "Pixels": {name: entry["pixels"] for name, entry in statistics["classes"].items()},
        "Instances": statistics["instances"],
        "3D boxes": {name: entry["count"] for name, entry in boxes.items()},
    }
    wanted = [["Pixels"], ["Instances", "3D boxes"]]
    rows = [shown for row in wanted if (shown := [title for title in row if bars[title]])]
    rows += [["distances", "azimuths"]] * bool(boxes)
    figure.set_figheight(_ROW_INCHES * max(1, len(rows)))
    figure.suptitle(f"{statistics['frames']:,} frames")
    panels = figure.subplot_mosaic([[row[0], row[-1]] for row in rows]) if rows else {}
    for title in bars.keys() & panels.keys():
        _bars(panels[title], title, bars[title])
    if statistics["instances"] and statistics["frames_with"]["derived_instances"]:
        panels["Instances"].set_title("Instances by class (derived, without crowd regions)")
    if boxes:
        _curves(panels["distances"], boxes, "distances", statistics["distance_edges_m"])
        _curves(panels["azimuths"], boxes, "azimuths", statistics["azimuth_edges_deg"])
        panels["distances"].set(title="Box distances", xlabel="metres from the camera")
        panels["azimuths"].set(title="Box azimuths", xlabel="degrees (left is positive)")
        panels["azimuths"].invert_xaxis()


def _bars(axes: Any, title: str, counts: Mapping[str, int]) -> None:
    names = sorted(filter(counts.__getitem__, counts), key=counts.__getitem__, reverse=True)
    absent = len(counts) - len(names)
    axes.set_title(f"{title} by class" + f" ({absent} more do not occur)" * bool(absent))
    heights = [counts[name] for name in names]
    axes.bar(range(len(names)), heights)
    axes.locator_params(axis="y", integer=True)
    if heights and heights[0] > 20 * heights[-1]:
        axes.set(yscale="log", ylim=(10 ** np.floor(np.log10(heights[-1] / 2)), 2 * heights[0]))
    axes.set_xticks(range(len(names)), map(_plain, names), rotation=40, ha="right")
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)


def _curves(axes: Any, boxes: dict[str, Any], histogram: str, edges: list[int]) -> None:
    """Of the commonest categories, over the bins that any of them uses."""
    shown = dict(list(boxes.items())[:_CURVES])
    used = np.flatnonzero(np.sum([entry[histogram] for entry in shown.values()], axis=0))
    first, last = used[0], used[-1] + 1
    for name, entry in shown.items():
        shares = 100 * np.array(entry[histogram][first:last]) / entry["count"]
        label = f"{_plain(name)} ({entry['count']:,})"
        axes.stairs(shares, edges[first : last + 1], linewidth=1.6, label=label)
    axes.set_ylabel("% of the class")
    axes.grid(alpha=0.3)
    axes.legend()


def _plain(name: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return name.replace("$", r"\$")
