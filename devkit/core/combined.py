"""A source that joins several others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Bools, UInt8s, UInt16s
from devkit.core.catalog import Catalog, Group, natural_order
from devkit.core.source import ALL_ROWS, Discrepancy, Source
from devkit.core.view import View
from devkit.drive.bus import RawBus
from devkit.errors import MissingError, RequestError
from devkit.formats.images import Size
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig


class Combined(Source):
    """Joins sources with the same classes and calibration, and no frame in common."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self._sources = tuple(parts)
        self.roots = tuple(root for part in parts for root in part.roots)
        self.notes = tuple(note for part in parts for note in part.notes)
        self.unread = tuple(files for part in parts for files in part.unread)
        self.stored_override = next(filter(None, (part.stored_override for part in parts)), None)
        labelled = [part for part in parts if part.taxonomy] or parts
        self.taxonomy, self.default_classes = labelled[0].taxonomy, labelled[0].default_classes
        self.derive_instances = labelled[0].derive_instances
        self.conventions = max((part.conventions for part in parts), key=lambda c: len(c.scenes))
        if len({(_names(part), View.default_of(part).lookup) for part in labelled}) > 1:
            raise self._mismatch("their classes differ")
        if len({part.catalog.ids.dtype.kind for part in parts}) > 1:
            raise self._mismatch("some hold frames of scenes and some do not")
        self._merge_catalogs()

    @override
    def size(self, row: int) -> Size:
        source, row = self._locate(row)
        return source.size(row)

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        source, row = self._locate(row)
        return source.pixels(row, modality, band)

    @override
    def stamp(self, row: int) -> str:
        source, row = self._locate(row)
        return source.stamp(row)

    @override
    def encoded(self, row: int, modality: str) -> bytes | None:
        source, row = self._locate(row)
        return source.encoded(row, modality)

    @override
    def parts(self, row: int) -> tuple[str, ...]:
        source, row = self._locate(row)
        return source.parts(row)

    @override
    def nir_mask(self, row: int) -> Bools | None:
        source, row = self._locate(row)
        return source.nir_mask(row)

    @override
    def camera(self, row: int) -> Camera:
        source, row = self._locate(row)
        return source.camera(row)

    @override
    def timestamp_us(self, row: int) -> int | None:
        source, row = self._locate(row)
        return source.timestamp_us(row)

    @override
    def lidar(self, row: int) -> PointCloud:
        source, row = self._locate(row)
        return source.lidar(row)

    @override
    def point_labels(self, row: int) -> UInt8s | None:
        source, row = self._locate(row)
        return source.point_labels(row)

    @override
    def derived_instances(self, row: int) -> UInt16s | None:
        source, row = self._locate(row)
        return source.derived_instances(row)

    @override
    def boxes(self, row: int) -> list[Box]:
        source, row = self._locate(row)
        return source.boxes(row)

    @override
    def audit(self, row: int, cloud: PointCloud | None, boxes: list[Box]) -> list[Discrepancy]:
        source, row = self._locate(row)
        return source.audit(row, cloud, boxes)

    @override
    def is_packed(self, row: int) -> bool:
        source, row = self._locate(row)
        return source.is_packed(row)

    @cached_property
    @override
    def rig(self) -> Rig:
        rigs = []
        for part in self._sources:
            with suppress(MissingError):
                rigs.append(part.rig)
        if any(rig != rigs[0] for rig in rigs):
            raise self._mismatch("their calibrations differ")
        return rigs[0] if rigs else self._sources[0].rig

    @override
    def bus(self, scene: str) -> RawBus:
        *others, last = self._holding(scene)
        for part in others:
            with suppress(MissingError):
                return part.bus(scene)
        return last.bus(scene)

    @override
    def origin_us(self, scene: str) -> int | None:
        origins = [part.origin_us(scene) for part in self._holding(scene)]
        return min((origin for origin in origins if origin is not None), default=None)

    @override
    def is_drive(self, scene: str) -> bool:
        return any(part.is_drive(scene) for part in self._holding(scene))

    def _locate(self, row: int) -> tuple[Source, int]:
        """Return the source that holds a row, and the frame's row in that source."""
        number, inner_row = self._origins[row].tolist()
        return self._sources[number], inner_row

    def _holding(self, scene: str) -> list[Source]:
        return [p for p in self._sources if any(group.scene == scene for group in p.catalog.groups)]

    def _merge_catalogs(self) -> None:
        frames: dict[Group, list[tuple[Any, int, int, int]]] = defaultdict(list)
        for number, catalog in enumerate(part.catalog for part in self._sources):
            columns = zip(catalog.ids.tolist(), catalog.modalities.tolist(), strict=True)
            for row, (last, bits) in enumerate(columns):
                frames[catalog.group(row)].append((last, bits, number, row))
        groups = sorted(frames, key=lambda group: group.prefix)
        tables = [
            list(zip(*sorted(frames[group], key=_key_order), strict=True)) for group in groups
        ]
        for group, (ids, *_) in zip(groups, tables, strict=True):
            if len(set(ids)) < len(ids):
                raise self._mismatch(f"two hold {group.prefix}/{Counter(ids).most_common(1)[0][0]}")
        lasts = [np.array(table[0]) for table in tables]
        self.catalog = Catalog.of(groups, lasts, [np.array(table[1], np.uint8) for table in tables])
        self._origins = np.concatenate([np.column_stack(table[2:]) for table in tables])

    def _mismatch(self, cause: str) -> RequestError:
        return RequestError(f"{', '.join(self.roots)} cannot be opened as one: {cause}.")


def _key_order(frame: tuple[int | str, int, int, int]) -> Any:
    return natural_order(frame[0]) if isinstance(frame[0], str) else frame[0]


def _names(source: Source) -> tuple[str, ...]:
    return source.taxonomy.names if source.taxonomy else ()
