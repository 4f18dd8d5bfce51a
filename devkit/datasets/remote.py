"""A dataset in a bucket, which is listed only when it is clear which scenes are needed."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from typing_extensions import override

from devkit.arrays import Ints
from devkit.core.dataset import Dataset, listed
from devkit.core.drive import Drive
from devkit.core.source import Source
from devkit.core.view import View
from devkit.datasets.a2d2.index import SCENE, Scope
from devkit.errors import RequestError, UnknownKeyError


class LazyDataset(Dataset):
    """Lists only the named scenes for `select`, `drive` and a key, and all for any other use.

    A scene is never listed in part, since its times, sweeps and poses depend on all its cameras.
    """

    def __init__(self, roots: Iterable[object], index: Callable[[Scope | None], Dataset]) -> None:
        self._names, self._index = ", ".join(map(str, roots)), index
        self._parts: dict[Scope, Dataset] = {}

    @cached_property
    def _whole(self) -> Dataset:
        self._parts.clear()
        return self._index(None)

    @property
    @override
    def source(self) -> Source:
        return self._whole.source

    @property
    @override
    def view(self) -> View:
        return self._whole.view

    @property
    @override
    def rows(self) -> Ints:
        return self._whole.rows

    def __repr__(self) -> str:
        return repr(self._whole) if self._is_listed else f"<Dataset at {self._names}, not listed>"

    def __getitem__(self, which: Any) -> Any:
        try:
            part = self._within(_scope(key=which)) if isinstance(which, str) else self._whole
        except RequestError as error:
            raise UnknownKeyError(str(error)) from error
        return part[which]

    @override
    def select(self, **conditions: Any) -> Any:
        for name in ("scene", "key"):
            if not isinstance(conditions.get(name), str | None):
                conditions[name] = list(conditions[name])  # an iterator would be used up
        return self._within(_scope(**conditions)).select(**conditions)

    @override
    def drive(self, scene: str | None = None) -> Drive:
        return self._within(_scope(scene=scene)).drive(scene)

    @override
    def _replaced(self, **changes: Any) -> Any:
        return self._whole._replaced(**changes)

    @property
    def _is_listed(self) -> bool:
        return "_whole" in vars(self)

    def _within(self, scope: Scope) -> Dataset:
        if self._is_listed or scope == Scope():
            return self._whole
        if scope not in self._parts:
            self._parts[scope] = self._index(scope)
        return self._parts[scope]


def _scope(scene: Any = None, key: Any = None, **others: object) -> Scope:
    of_keys = tuple(text.partition("/")[0] for text in listed(key))
    scenes = listed(scene) + (of_keys if all(map(SCENE.fullmatch, of_keys)) else ())
    return Scope(frozenset(scenes) or None)
