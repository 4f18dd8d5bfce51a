"""A cache in memory for objects that are sent to worker processes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Self, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Keeps the values that were used last.

    Unlike `functools.lru_cache`, it can be an attribute of a pickled object: the copy is empty.
    """

    def __init__(self, size: int = 32) -> None:
        self._size = size
        self._values: OrderedDict[K, V] = OrderedDict()

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        return type(self), (self._size,)

    def get(self, key: K, compute: Callable[[], V]) -> V:
        """Return the value of a key, and compute it first if the cache lacks it."""
        try:  # each step is atomic, so threads at worst compute a value twice
            value = self._values[key]
            self._values.move_to_end(key)
        except KeyError:
            value = self._values[key] = compute()
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value
