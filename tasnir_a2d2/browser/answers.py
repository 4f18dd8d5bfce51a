"""The answers to the page's requests. A frame is named by its key, and never by a path."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import numpy as np
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import Error, MissingError, RequestError, UnknownKeyError
from devkit.formats.images import PNG_SIGNATURE
from devkit.lru import LruCache
from tasnir_a2d2.browser import details
from tasnir_a2d2.browser.columns import FINDING_COLUMNS, SCORE, LoadedColumns
from tasnir_a2d2.browser.histograms import Histograms
from tasnir_a2d2.browser.layers import LARGEST_SIDE, OPACITY, Picture, layers_of
from tasnir_a2d2.browser.pictures import Pictures
from tasnir_a2d2.browser.selection import Finder, FoundFrames, Query
from tasnir_a2d2.browser.timeline import DriveTimeline
from tasnir_a2d2.checks.findings import CheckReport, Finding, camera_key

if TYPE_CHECKING:
    from tasnir_a2d2.browser.scores import FrameScores

T = TypeVar("T")
Json = dict[str, Any]
PAGE_SIZE = 60
_MAX_FINDINGS = 1000
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Side = Annotated[int, msgspec.Meta(ge=16, le=LARGEST_SIDE)]
_ClassId = Annotated[int, msgspec.Meta(ge=0, le=255)]


class Answers:
    """One method for each request of the page. Several threads call them at once."""

    def __init__(
        self,
        dataset: Dataset,
        scores: "FrameScores | None" = None,
        report: CheckReport | None = None,
        workers: int | None = None,
    ) -> None:
        self._dataset, self._scores, self._report = dataset, scores, report
        self._pictures = Pictures(dataset, scores, workers)
        try:
            self._columns = LoadedColumns(dataset, scores, report, workers)
        except BaseException:
            self._pictures.close()
            raise
        self._finder, self._histograms = Finder(dataset, self._columns), Histograms(self._columns)
        self._pixels = LruCache[tuple[int, str], details.PixelValues](2)
        self._timelines = LruCache[str, DriveTimeline](4)
        shares = self._columns.shares
        self._shares = dict(zip(dataset.taxonomy.names, shares, strict=True)) if shares else {}

    def routes(self) -> list[Route]:
        """List the addresses. Each has the name of its method."""
        methods: list[Callable[[QueryParams], Json | bytes | str]] = [
            self.dataset, self.frames, self.place, self.selection, self.keys, self.frame,
            self.pixel, self.thumbnail, self.picture, self.drive, self.moment,
            self.findings,
        ]  # fmt: skip
        return [Route(f"/{method.__name__}", partial(_respond, method)) for method in methods]

    def close(self) -> None:
        """Stop all work in the background."""
        self._columns.close()
        self._pictures.close()

    def dataset(self, values: QueryParams) -> Json:
        """Describe what stays the same while the page is open."""
        data, scores = self._dataset, self._scores
        classes = (
            zip(self._shares.items(), data.taxonomy.colors, strict=True) if self._shares else ()
        )
        return {
            "name": ", ".join(PurePath(root).name for root in data.roots),
            "roots": data.roots,
            "notes": [*data.notes, *map(str, data.unread), *([scores.note] if scores else [])],
            "frames": len(data),
            "aspect": _aspect_ratio(data[0]),
            "classes": [{"name": n, "column": column, "color": c} for (n, column), c in classes],
            "layers": list(map(asdict, layers_of(data, scores))),
            "opacity": OPACITY,
            "drives": data.drives,
            "example": self._example(),
            "scores": scores and {"name": scores.figure.name, "legend": scores.legend},
            "report": self._report and str(self._report),
        }

    def frames(self, values: QueryParams) -> Json:
        """Give a page of the selection with its histograms, or the progress of its columns."""
        query = self._query(values)
        found = self._finder.find(query)
        if found:
            self._columns.load(values.getlist("compute"), found.scope)
        self._columns.look_for_cached(partial(self._pictures.wait_until_idle, time.monotonic()))
        # The progress is read first. If it says that the work has ended, its results are below.
        answer: Json = {"pending": self._columns.progress, "page": 1, "pages": 1}
        answer |= {
            "sort": query.sort,
            "descending": query.descending,
            "columns": self._columns.names,
        }
        if not found:
            return answer | {"pending": answer["pending"] or {"text": "Loading the table"}}
        pages = max(math.ceil(len(found.positions) / PAGE_SIZE), 1)
        page = min(max(_value(values, "page", int, 1), 1), pages)
        return answer | {
            "total": len(found.positions),
            "damaged": found.damaged,
            "page": page,
            "pages": pages,
            "frames": self._tiles(found, slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE)),
            "facets": self._histograms.facets(found.mask),
            "classes": self._histograms.classes(found),
            "numeric": self._histograms.numeric,
            "histograms": self._histograms.of_values(found, values.getlist("histogram")),
        }

    def place(self, values: QueryParams) -> Json:
        """Give a frame's place in the selection, and the keys before and after it."""
        if not (found := self._finder.find(self._query(values))):
            return {"pending": True}
        for at in np.flatnonzero(found.positions == self._position(values))[:1].tolist():
            before, after = found.positions[:at][-1:], found.positions[at + 1 :][:1]
            return {
                "place": at + 1,
                "total": len(found.positions),
                "page": at // PAGE_SIZE + 1,
                "previous": next(iter(self._finder.keys(before)), None),
                "next": next(iter(self._finder.keys(after)), None),
            }
        return {}

    def selection(self, values: QueryParams) -> Json:
        """Give the option that selects the same frames in another command."""
        return self._finder.recipe(self._found(values))

    def keys(self, values: QueryParams) -> str:
        """Give the selection as a file for `--keys`."""
        return "".join(f"{key}\n" for key in self._finder.keys(self._found(values).positions))

    def frame(self, values: QueryParams) -> Json:
        """Give the text on a frame's page."""
        sample = self._sample(values)
        description = details.describe(sample, self._scores)
        shared = camera_key(sample), f"{sample.scene}/bus"
        findings = [asdict(f) for key in (sample.key, *shared) for f in self._findings.get(key, ())]
        table, position = self._columns.table, self._position(values)
        known = [name for name in ("split", "brightness", "ndvi") if name in table]
        facts = [(name, table[name][position]) for name in known]
        description["facts"] += [(name, value) for name, value in facts if value is not None]
        return {**description, "key": values["key"], "findings": findings}

    def pixel(self, values: QueryParams) -> Json:
        """Give the class and the other values under the pointer."""
        sample = self._sample(values)
        state = sample.row, self._dataset.stamp(sample.row)
        pixels = self._pixels.get(state, lambda: details.PixelValues(sample, self._scores))
        return pixels.at(_value(values, "u", int, 0), _value(values, "v", int, 0))

    def thumbnail(self, values: QueryParams) -> bytes:
        """Give a frame's image in the grid."""
        sample, layers = self._sample(values), frozenset(values.getlist("layer"))
        return self._pictures.thumbnail(sample, self._dataset.stamp(sample.row), layers)

    def picture(self, values: QueryParams) -> bytes:
        """Give an image of a frame with its layers, or its view from above."""
        picture = Picture(
            self._sample(values).row,
            _value(values, "side", _Side, None),
            frozenset(values.getlist("layer")),
            values.get("color", "depth"),
            _value(values, "opacity", _Share, OPACITY),
            _value(values, "only", _ClassId, None),
            "above" in values,
        )
        return self._pictures.draw(picture)

    def drive(self, values: QueryParams) -> Json:
        """Give the timeline of a drive, on which the selection is marked."""
        query = self._query(values)
        found = self._finder.find(query) if query.where else None
        selected = self._dataset.rows[found.mask] if found else None
        description = self._timeline(values.get("drive", "")).describe(selected)
        return {**description, "pending": bool(query.where) and not found}

    def moment(self, values: QueryParams) -> Json:
        """Give the frames and signals of a drive at a time, or at the time of a frame."""
        timeline = self._timeline(values.get("scene", ""))
        if "key" in values:
            return timeline.moment(timeline.seconds_of(self._sample(values)))
        return timeline.moment(_value(values, "seconds", _Seconds, 0))

    def findings(self, values: QueryParams) -> Json:
        """List the report's findings of one kind or of all, with the errors first."""
        every = self._report.findings if self._report else ()
        chosen = [finding for finding in every if values.get("kind") in (None, finding.kind)]
        shown = sorted(chosen, key=lambda finding: finding.severity)[:_MAX_FINDINGS]
        return {
            "kinds": Counter(finding.kind for finding in every).most_common(),
            "total": len(chosen),
            "findings": [{**asdict(f), "is_frame": f.key in self._positions} for f in shown],
        }

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self._columns.table["key"].to_list())}

    @cached_property
    def _findings(self) -> dict[str, list[Finding]]:
        findings = defaultdict(list)
        for finding in self._report.findings if self._report else ():
            findings[finding.key].append(finding)
        return findings

    def _position(self, values: QueryParams) -> int:
        if (key := values.get("key", "")) not in self._positions:
            raise UnknownKeyError(f"There is no frame {key!r} among those of this page.")
        return self._positions[key]

    def _sample(self, values: QueryParams) -> Sample:
        return self._dataset[self._position(values)]

    def _timeline(self, scene: str) -> DriveTimeline:
        return self._timelines.get(scene, lambda: DriveTimeline(self._dataset.drive(scene)))

    def _query(self, values: QueryParams) -> Query:
        is_worst_highest = self._scores.figure.lower_is_better if self._scores else None
        return Query.parse(values, self._shares, is_worst_highest)

    def _found(self, values: QueryParams) -> FoundFrames:
        if not (found := self._finder.find(self._query(values))):
            raise MissingError("The columns of this selection are still being computed.")
        return found

    def _tiles(self, found: FoundFrames, part: slice) -> list[Json]:
        table = self._columns.table_for(found.scope)
        shown = [SCORE, found.query.sort]
        shown = [n for n in dict.fromkeys(shown) if n in table and table[n].dtype.is_numeric()]
        counts = {f"{s}s": column for s, column in FINDING_COLUMNS.items() if column in table}
        needed = dict.fromkeys(["key", *shown, *counts.values()])
        return [
            {
                "key": row["key"],
                "values": [(name, row[name]) for name in shown if name not in counts.values()],
                **{name: row[column] for name, column in counts.items()},
            }
            for row in table.select(*needed)[found.positions[part]].iter_rows(named=True)
        ]

    def _example(self) -> str:
        """Write a condition that works on this data, for the empty input field."""
        turning = "abs(steering_wheel_angle) > 0.5" if self._dataset.has("bus").any() else None
        if "nearest_pedestrian_m" in self._columns.names:
            return f"nearest_pedestrian_m < 15 and {turning or 'boxes_car > 2'}"
        shares = [f"{column} > 0.1" for column in self._columns.shares[:1]]
        return " and ".join([*shares, turning or "brightness < 0.3"])


def _aspect_ratio(sample: Sample) -> float | None:
    """Return the shape of the grid's tiles, or None if the frame's size cannot be read."""
    try:
        width, height = sample.size
    except Error:
        return None
    return min(max(width / height, 0.75), 3)


def _value(values: QueryParams, name: str, kind: Any, default: T) -> T:
    """Read one value of a request, as a type that msgspec checks."""
    try:
        value: T = msgspec.convert(values[name], kind, strict=False) if name in values else default
    except msgspec.ValidationError as error:
        raise RequestError(f"The {name} in the address is invalid: {error}.") from None
    return value


def _respond(method: Callable[[QueryParams], Json | bytes | str], request: Request) -> Response:
    answer, headers = method(request.query_params), {"cache-control": "no-store"}
    if isinstance(answer, bytes):
        kind = "image/png" if answer.startswith(PNG_SIGNATURE) else "image/jpeg"
        return Response(answer, headers={"cache-control": "private, max-age=60"}, media_type=kind)
    if isinstance(answer, str):
        headers["content-disposition"] = 'attachment; filename="keys.txt"'
        return Response(answer, headers=headers, media_type="text/plain")
    return Response(json.dumps(_finite(answer)), headers=headers, media_type="application/json")


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
