"""A2D2's files, gathered from several stores."""

import logging
from collections.abc import Sequence

from devkit.a2d2.index import CALIBRATION_NAME, IndexBuilder
from devkit.a2d2.source import A2D2Source, Stored
from devkit.errors import DataError, Error, MissingError
from devkit.storage import File, Store
from devkit.storage.locations import store_at, tars_in
from devkit.storage.tar import Tar


class Finder:
    def __init__(self, named: Sequence[Store]) -> None:
        self.stores: list[Store] = []
        self.notes: list[str] = []
        self.damage: dict[str, str] = {}
        self._builder = IndexBuilder()
        self._named_tars = {store.path for store in named if isinstance(store, Tar)}

    def add(self, store: Store) -> bool:
        """Whether it has anything of A2D2's. A folder stands for its tars too."""
        series, stores = self._builder.series_count, len(self.stores)
        if self._builder.add(store):
            self.stores.append(store)
        is_unpacked, tars = self._builder.series_count > series, tars_in(store)
        for path in (path for path in tars if path not in self._named_tars):
            # Indexing a tar that lies beside its own contents would take long, and add nothing.
            if is_unpacked and (root := path.with_name(path.stem.partition("-")[0])).is_dir():
                self.notes.append(f"{path} is not read, since {root} is there. Name it too.")
                continue
            try:
                self.report(tar := store_at(path))
                self.add(tar)
            except Error as error:
                self.warn(f"Left out: {error}")
                if isinstance(error, DataError):
                    self.damage[str(path)] = error.cause
        return len(self.stores) > stores or not self._named_tars.isdisjoint(tars)

    def report(self, store: Store) -> None:
        """Pass on what a store knows to be missing or damaged."""
        self.warn(*store.notes)
        self.damage |= store.damage

    def warn(self, *notes: str) -> None:
        """Say at once that data is missing. With no handler, it goes to standard error."""
        for note in notes:
            self.notes.append(note)
            logging.getLogger("tasnir_a2d2").warning(note)

    def source(self, calibration: File | None, stored: Stored | None) -> A2D2Source:
        if not (index := self._builder.build()):
            raise MissingError(
                f"{self.stores[0]} has no frames. A2D2's files are named like "
                "20181107133258_camera_frontcenter_000000250.png."
            )
        above = filter(None, (store.above(CALIBRATION_NAME) for store in self.stores))
        files = (calibration,) if calibration else index.calibrations or (*dict.fromkeys(above),)
        return A2D2Source(index, tuple(map(str, self.stores)), files, stored)
