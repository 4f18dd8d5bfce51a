"""A dataset in a bucket, which is listed only once it is known what is wanted of it."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

from devkit.a2d2.scope import SCENE, Scope
from devkit.dataset import Dataset, listed
from devkit.errors import RequestError, UnknownKeyError

if TYPE_CHECKING:
    from devkit.drive import Drive


class Deferred(Dataset):
    """`select`, `drive` and a look-up by key list only their scenes. All else lists the whole.

    A scene is never listed in part, since its times, sweeps and poses rest on all its cameras.
    """

    _roots: str
    _list: Callable[[Scope | None], Dataset]

    @classmethod
    def of(cls, roots: Iterable[object], list_within: Callable[[Scope | None], Dataset]) -> Self:
        dataset = object.__new__(cls)  # without the fields, so that `__getattr__` sees their use
        vars(dataset).update(_roots=", ".join(map(str, roots)), _list=list_within, _parts={})
        return dataset

    def __getattr__(self, name: str) -> Any:
        if name not in (field.name for field in fields(self)):
            raise AttributeError(f"'Dataset' object has no attribute {name!r}")
        vars(self).update(vars(self._list(None)), _parts={})
        return vars(self)[name]

    def __repr__(self) -> str:
        return super().__repr__() if self._is_listed else f"<Dataset at {self._roots}, not listed>"

    def __getitem__(self, which: Any) -> Any:
        try:
            part = self._within(_scope(key=which)) if isinstance(which, str) else self
        except RequestError as error:
            raise UnknownKeyError(str(error)) from error
        return Dataset.__getitem__(part, which)

    def select(self, **conditions: Any) -> Any:
        for name in ("scene", "key"):
            if not isinstance(conditions.get(name), str | None):
                conditions[name] = list(conditions[name])  # an iterator would be used up
        return Dataset.select(self._within(_scope(**conditions)), **conditions)

    def drive(self, scene: str | None = None) -> "Drive":
        return Dataset.drive(self._within(_scope(scene=scene)), scene)

    @property
    def _is_listed(self) -> bool:
        return "rows" in vars(self)

    def _within(self, scope: Scope) -> Dataset:
        if self._is_listed or scope == Scope():
            return self
        parts: dict[Scope, Dataset] = vars(self)["_parts"]
        if scope not in parts:
            parts[scope] = self._list(scope)
        return parts[scope]


def _scope(scene: Any = None, key: Any = None, **others: object) -> Scope:
    of_keys = tuple(text.partition("/")[0] for text in listed(key))
    scenes = listed(scene) + (of_keys if all(map(SCENE.fullmatch, of_keys)) else ())
    return Scope(frozenset(scenes) or None)
