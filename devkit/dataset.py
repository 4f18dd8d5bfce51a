"""A sequence of samples."""

import logging
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, overload

import numpy as np

from devkit import splits
from devkit.arrays import Array, Bools, Ints
from devkit.catalog import modality_bits
from devkit.errors import MissingError, RequestError, UnknownKeyError, unknown
from devkit.geometry.rig import Rig
from devkit.sample import Sample
from devkit.source import NO_TIME, Source
from devkit.view import Viewable

if TYPE_CHECKING:
    from devkit.drive import Drive

Names = str | Iterable[str]
_log = logging.getLogger("tasnir_a2d2")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Viewable):
    """Samples in key order. Selections and views are lazy, and return a new dataset."""

    rows: Ints
    scheme: str | None = None
    """That of the split which was selected, if it named one."""

    @classmethod
    def whole(cls, source: Source) -> Self:
        return cls(source, source.default_view, np.arange(len(source.catalog)))

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} frames from {', '.join(self.source.roots)}>"

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(self.source, self.view, int(row)) for row in self.rows)

    def __contains__(self, key: object) -> bool:
        key = key.key if isinstance(key, Sample) else key
        return isinstance(key, str) and self.source.catalog.find(key) in self.rows

    @overload
    def __getitem__(self, which: slice | list[Any] | Array) -> Self: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, which: str | SupportsIndex) -> Sample: ...
    def __getitem__(self, which: str | SupportsIndex | slice | list[Any] | Array) -> Sample | Self:
        """A sample by position or key; a dataset by a slice, a mask or a list of either."""
        if isinstance(which, str):
            return Sample(self.source, self.view, int(self._rows_of([which])[0]))
        if isinstance(which, list) and which and isinstance(which[0], str):
            return replace(self, rows=self._rows_of(list(map(str, which))))
        if isinstance(which, slice | list) or (isinstance(which, np.ndarray) and which.ndim):
            return replace(self, rows=self.rows[which])
        if not -len(self) <= (position := operator.index(which)) < len(self):
            raise IndexError(f"There is no frame {position}: this selection holds {len(self):,}.")
        return Sample(self.source, self.view, int(self.rows[position]))

    def keys(self) -> list[str]:
        return self.source.catalog.keys(self.rows)

    @property
    def scenes(self) -> tuple[str, ...]:
        return self._present("scene")

    @property
    def cameras(self) -> tuple[str, ...]:
        return self._present("camera")

    @property
    def drives(self) -> tuple[str, ...]:
        """The scenes that are continuous recordings."""
        return tuple(filter(self.source.is_drive, self.scenes))

    @property
    def timestamps_us(self) -> Ints:
        """(N,) int64. If some frames have no time, a masked array that hides them."""
        times = self.source.timestamps_us(self.rows)
        return np.ma.masked_equal(times, NO_TIME) if NO_TIME in times else times

    @property
    def rig(self) -> Rig:
        return self.source.rig

    def select(
        self,
        *,
        split: str | None = None,
        scene: Names | None = None,
        camera: Names | None = None,
        key: Names | None = None,
        exclude: Names = (),
        has: Names = (),
        start: float | None = None,
        end: float | None = None,
    ) -> Self:
        """The frames that meet all conditions.

        `split` is a name, `scheme/name` or `file.toml/name`. `has` names modalities. `start` and
        `end` (exclusive) are seconds from the earliest image of each frame's scene. `exclude`
        names keys to leave out, such as `ta.check(ds).error_keys`; they need not be in the data.
        """
        wanted = modality_bits(listed(has))
        keep = self.source.catalog.modalities[self.rows] & wanted == wanted
        if split is not None:
            keep &= splits.members(self.source, split)[self.rows]
        if scene is not None:
            keep &= self._among("scene", listed(scene))
        if camera is not None:
            keep &= self._among("camera", listed(camera))
        if key is not None:
            keep &= np.isin(self.rows, self._rows_of(listed(key)))
        if unwanted := listed(exclude):
            keep &= ~np.isin(self.rows, self._rows_among(unwanted))
        scheme = self.scheme if split is None else splits.scheme_and_name(split)[0]
        kept = replace(self, rows=self.rows[keep], scheme=scheme)
        return kept if start is None and end is None else kept._between(start, end)

    def splits(self, scheme: str | None = None) -> dict[str, Self]:
        """The splits that have frames here, by name; by default of the selection's scheme."""
        masks = splits.partition(self.source, scheme or self.scheme)
        return {name: part for name, mask in masks.items() if (part := self[mask[self.rows]])}

    def drive(self, scene: str | None = None) -> "Drive":
        """One scene over time. Its name can be left out if there is only one."""
        from devkit.drive import Drive

        if not self.scenes:
            raise MissingError(f"{', '.join(self.source.roots)} has no frames of an A2D2 scene.")
        if scene is None and len(choices := self.drives or self.scenes) > 1:
            raise RequestError(f"Name one of the scenes: {', '.join(choices)}.")
        return Drive(self.select(scene=choices[0] if scene is None else scene))

    def _present(self, field: str) -> tuple[str, ...]:
        catalog = self.source.catalog
        numbers = np.flatnonzero(np.bincount(catalog.group_numbers(self.rows)))
        return tuple(sorted({getattr(catalog.groups[n], field) for n in numbers} - {None}))

    def _among(self, field: str, names: Sequence[str]) -> Bools:
        catalog = self.source.catalog
        values = [getattr(group, field) for group in catalog.groups]
        for name in set(names).difference(values):
            raise unknown(field, name, sorted(set(values) - {None}))
        return np.array([value in names for value in values])[catalog.group_numbers(self.rows)]

    def _rows_of(self, keys: Sequence[str]) -> Ints:
        found = [self.source.catalog.find(key) for key in keys]
        rows = np.array([-1 if row is None else row for row in found], np.int64)
        for place in np.flatnonzero(~np.isin(rows, self.rows))[:1].tolist():
            example = f" Keys look like {self[0].key!r}." if len(self) else ""
            raise UnknownKeyError(f"There is no frame {keys[place]!r} in this selection.{example}")
        return rows

    def _rows_among(self, keys: Sequence[str]) -> list[int]:
        if keys[0].lower().endswith(".json"):
            raise RequestError(f"exclude takes keys: ta.CheckReport.load({keys[0]!r}).error_keys.")
        return [row for row in map(self.source.catalog.find, keys) if row is not None]

    def _between(self, start: float | None, end: float | None) -> Self:
        first, last = -np.inf if start is None else start, np.inf if end is None else end
        if not first < last:
            raise RequestError(f"The start ({start} s) must lie before the end ({end} s).")
        times = self.source.timestamps_us(self.rows, lenient=True)
        if len(self) and (times == NO_TIME).all():
            raise MissingError("start and end need times, but none of these frames has one.")
        if untimed := np.count_nonzero(times == NO_TIME):
            _log.warning("Left out: %d frames whose camera JSON is absent or damaged.", untimed)
        seconds = np.full(len(self), np.nan)
        for scene in self.scenes:
            if (timed := self._among("scene", [scene]) & (times != NO_TIME)).any():
                seconds[timed] = (times[timed] - (self.source.origin_us(scene) or 0)) / 1e6
        return self[(seconds >= first) & (seconds < last)]


def as_dataset(data: object) -> Dataset:
    """What a command's function was given."""
    if isinstance(data, Sample):
        return Dataset(data.source, data.view, np.array([data.row]))
    if not isinstance(data, Dataset):
        raise RequestError(f"Expected a dataset, not {data!r}. ta.open(path) gives one.")
    return data


def require_frames(dataset: Dataset) -> Dataset:
    if not dataset:
        raise MissingError("The selection holds no frames. `a2d2 info` shows what there is.")
    return dataset


def listed(names: Names | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(() if names is None else names)
