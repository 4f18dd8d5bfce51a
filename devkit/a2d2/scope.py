"""Which folders of A2D2's layout a selection needs, where listing them all is slow."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from devkit.errors import unknown
from devkit.storage import Store

if TYPE_CHECKING:
    from devkit.storage.bucket import Bucket

SCENE = re.compile(r"[0-9]{8}_[0-9]{6}")


@dataclass(frozen=True)
class Scope:
    """None is all. A folder that is not named as A2D2 names them is always listed."""

    scenes: Collection[str] | None = None
    cameras: Collection[str] | None = None

    def __call__(self, folder: str) -> int | None:
        """How many of the folder's first names to list."""
        name = folder.lower().removesuffix("/").rpartition("/")[2]
        if SCENE.fullmatch(name) and self.scenes is not None:
            return None if name in self.scenes else 0
        if name.startswith("cam_") and self.cameras is not None:
            return None if name.removeprefix("cam_") in self.cameras else 0
        return None

    def narrow(self, stores: Sequence[Store]) -> list[Store]:
        """The stores, with buckets cut down to this scope."""
        from devkit.storage.bucket import Bucket

        buckets = [store for store in stores if isinstance(store, Bucket)]
        if self.scenes and len(buckets) == len(stores):
            _require_scenes(self.scenes, [scenes_in(bucket) for bucket in buckets])
        return [replace(s, extent=self) if isinstance(s, Bucket) else s for s in stores]


def _require_scenes(wanted: Collection[str], of_each_bucket: list[list[str]]) -> None:
    """Afterwards, the message could no longer name the scenes that are there."""
    present = sorted(set().union(*of_each_bucket))
    if all(of_each_bucket) and (missing := sorted(set(wanted).difference(present))):
        raise unknown("scene", missing[0], present)


def scenes_in(bucket: "Bucket") -> list[str]:
    """The scenes that have a folder, without a look into any."""
    outer, above_scenes = bucket.extent or Scope(), Scope(scenes=())
    narrowed = replace(bucket, extent=lambda f: 0 if outer(f) == 0 else above_scenes(f))
    names = {name for listing in narrowed.listings() for name in listing.children}
    return sorted(filter(SCENE.fullmatch, names))
