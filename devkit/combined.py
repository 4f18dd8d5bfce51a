"""Several sources as one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from devkit.catalog import Catalog, Group
from devkit.errors import MissingError, RequestError
from devkit.geometry.rig import Rig
from devkit.source import RawBus, Source
from devkit.visnir.patterns import natural_order


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: "Combined", row: int, *arguments: object) -> object:
        part, inner_row = self.origins[row].tolist()
        return getattr(self.parts[part], name)(inner_row, *arguments)

    return method


class Combined(Source):
    """Sources with the same classes and calibration, and no frame in common."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = tuple(parts)
        self.roots = tuple(root for part in parts for root in part.roots)
        self.notes = tuple(note for part in parts for note in part.notes)
        self.unread = tuple(files for part in parts for files in part.unread)
        self.stored_override = next(filter(None, (part.stored_override for part in parts)), None)
        labelled = [part for part in parts if part.taxonomy] or parts
        self.taxonomy, self.default_view = labelled[0].taxonomy, labelled[0].default_view
        if len({(_names(part), part.default_view.lookup) for part in labelled}) > 1:
            raise self._mismatch("their classes differ")
        if len({part.catalog.ids.dtype.kind for part in parts}) > 1:
            raise self._mismatch("some hold A2D2 frames and some do not")
        self._merge_catalogs()

    size, pixels, encoded = _forwarded("size"), _forwarded("pixels"), _forwarded("encoded")
    stamp, camera, nir_mask = _forwarded("stamp"), _forwarded("camera"), _forwarded("nir_mask")
    lidar, boxes, audit = _forwarded("lidar"), _forwarded("boxes"), _forwarded("audit")
    timestamp_us, point_labels = _forwarded("timestamp_us"), _forwarded("point_labels")

    derived_instances, present = _forwarded("derived_instances"), _forwarded("present")

    @property
    def rig(self) -> Rig:
        return self.remember("rig", self._common_rig)

    def bus(self, scene: str) -> RawBus:
        *others, last = self._holding(scene)
        for part in others:
            with suppress(MissingError):
                return part.bus(scene)
        return last.bus(scene)

    def origin_us(self, scene: str) -> int | None:
        origins = [part.origin_us(scene) for part in self._holding(scene)]
        return min((origin for origin in origins if origin is not None), default=None)

    def is_drive(self, scene: str) -> bool:
        return any(part.is_drive(scene) for part in self._holding(scene))

    def _holding(self, scene: str) -> list[Source]:
        return [p for p in self.parts if any(group.scene == scene for group in p.catalog.groups)]

    def _common_rig(self) -> Rig:
        rigs = []
        for part in self.parts:
            with suppress(MissingError):
                rigs.append(part.rig)
        if any(rig != rigs[0] for rig in rigs):
            raise self._mismatch("their calibrations differ")
        return rigs[0] if rigs else self.parts[0].rig

    def _merge_catalogs(self) -> None:
        frames: dict[Group, list[tuple[Any, int, int, int]]] = defaultdict(list)
        for number, catalog in enumerate(part.catalog for part in self.parts):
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
        self.origins = np.concatenate([np.column_stack(table[2:]) for table in tables])

    def _mismatch(self, cause: str) -> RequestError:
        return RequestError(f"{', '.join(self.roots)} cannot be opened as one: {cause}.")


def _key_order(frame: tuple[int | str, int, int, int]) -> Any:
    return natural_order(frame[0]) if isinstance(frame[0], str) else frame[0]


def _names(source: Source) -> tuple[str, ...]:
    return source.taxonomy.names if source.taxonomy else ()
