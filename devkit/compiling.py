"""Numba's cache of compiled functions, made optional. Only modules with kernels import this."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from numba.core.caching import FunctionCache
from numba.extending import is_jitted

_Function = TypeVar("_Function", bound=Callable[..., Any])


def cached(compiled: _Function) -> _Function:
    """Cache a Numba function on disk if possible. Numba's own `cache=True` raises if it cannot."""
    dispatcher: Any = compiled
    if is_jitted(dispatcher):  # it is not under NUMBA_DISABLE_JIT
        with suppress(RuntimeError):  # no cache folder can be written
            dispatcher._cache = _OptionalCache(dispatcher.py_func)
    return compiled


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file raises all sorts of exceptions
            self._clear()
            return None

    def save_overload(self, signature: object, result: object) -> None:
        try:
            super().save_overload(signature, result)
        except Exception:
            self._clear()  # the index is written first, and could now point to outdated code

    def _clear(self) -> None:
        with suppress(OSError):
            self.flush()
