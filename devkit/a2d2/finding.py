"""Gathers A2D2's files from several sources, and accounts for the other files in them."""

import re
from pathlib import Path

from devkit.a2d2.copies import differing_copies
from devkit.a2d2.index import CALIBRATION_NAME, IndexBuilder
from devkit.a2d2.scenes import DRIVES, LABELLED_SCENES
from devkit.a2d2.source import A2D2Source, Stored
from devkit.accounting import ANY_NAME, ARCHIVE, Account, Cause
from devkit.errors import DataError, Error, MissingError
from devkit.storage import File, Folder, Store
from devkit.storage.locations import store_at
from devkit.storage.tar_scan import is_unpacked
from devkit.unread import Unread, merged

_EXAMPLE = "20181107133258_camera_frontcenter_000000250.png"
_TAR_AT_TOP = re.compile(r"[^/]+\.tar", re.IGNORECASE)
NEAR_MISS = Cause(
    re.compile(
        r"[0-9]{8}[-_ ]?[0-9]{6}[-_ ](camera|label|lidar|instance|bus)|bus.?signals|cams.?lidars",
        re.IGNORECASE,
    ),
    "with a name that is nearly A2D2's",
    f"Use the published names, like {_EXAMPLE}. Only camera images may be JPEG.",
)
_OTHER = Cause(
    ANY_NAME, "not belonging to A2D2", "Open a pack or a folder of images by its own path."
)


class Finder:
    def __init__(self) -> None:
        self.accounts: dict[int, Account] = {}
        """The sources that hold A2D2's files, by their position."""
        self._stores: list[Store] = []
        self._builder = IndexBuilder()

    def add(self, account: Account) -> bool:
        """Index a source, and say whether it has anything of A2D2's. A folder includes its tars."""
        before = len(self._stores)
        tars = self._index(account.store, account)
        for path in tars:
            if not account.is_named(path):
                self._add_tar(path, account)
        if len(self._stores) > before or any(map(account.is_named, tars)):
            self.accounts[account.number] = account
        return account.number in self.accounts

    def source(self, calibration: File | None, stored: Stored | None) -> A2D2Source:
        if not (index := self._builder.build()):
            store = next(iter(self.accounts.values())).store
            problem = f"{store} has no frames. A2D2's files are named like {_EXAMPLE}."
            raise MissingError("\n".join([*map(str, self._unread()), problem]))
        # A partial download has the bus files of published scenes without their frames.
        scenes = {*LABELLED_SCENES, *DRIVES, *(group.scene for group in index.catalog.groups)}
        for bus in (bus for scene in index.buses.keys() - scenes for bus in index.buses[scene]):
            self.accounts[bus.place.source].add_unknown(bus.store, bus.head)
        for number, copies in differing_copies(index.all_overlaps(), self._builder.file_count):
            self.accounts[number].add(copies)
        above = filter(None, (store.above(CALIBRATION_NAME) for store in self._stores))
        files = (calibration,) if calibration else index.calibrations or (*dict.fromkeys(above),)
        source = A2D2Source(index, tuple(map(str, self._stores)), files, stored)
        source.unread = self._unread()
        return source

    def _unread(self) -> tuple[Unread, ...]:
        accounts = self.accounts.values()
        return merged(u for account in accounts for u in account.unread(ARCHIVE, NEAR_MISS, _OTHER))

    def _index(self, store: Store, account: Account) -> list[Path]:
        """Index one store, and return the tars that lie directly in it if it is a folder."""
        before, tars = self._builder.file_count, []
        for run in self._builder.add(store, account.runs(store), account.number):
            if isinstance(store, Folder) and isinstance(run, str) and _is_tar(store, run):
                tars.append(store.root / run)
            elif not (isinstance(run, str) and f"/{run.lower()}".endswith("/class_list.json")):
                account.add_unknown(store, run)
        if self._builder.file_count > before:
            self._stores.append(store)
        return sorted(tars)

    def _add_tar(self, path: Path, account: Account) -> None:
        # Indexing a tar that lies beside its own contents would take long, and add nothing.
        if is_unpacked(path):
            remedy = "If the unpacking was not finished, name the tar as a source too."
            account.add(Unread(1, str(path), "in tar format and already unpacked", remedy))
            return
        try:
            self._index(store_at(path), account)
        except Error as error:
            account.add(Unread(1, str(path), "unreadable as a tar", f"{str(error).rstrip('.')}."))
            if isinstance(error, DataError):
                account.add_damage(str(path), error.cause)


def _is_tar(folder: Folder, path: str) -> bool:
    return bool(_TAR_AT_TOP.fullmatch(path)) and folder.has(path)
