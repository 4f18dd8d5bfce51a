"""How slow steps show progress. They show none unless the layer above says how."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Bar = AbstractContextManager[Callable[[int], None]]
_draw: Callable[[str, int], Bar] | None = None


def show_with(draw: Callable[[str, int], Bar]) -> None:
    global _draw
    _draw = draw


def bar(title: str, total: int, *, shown: bool = True) -> Bar:
    """Yields the function that advances it."""
    return _draw(title, total) if _draw and shown else nullcontext(lambda steps: None)
