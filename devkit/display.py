"""How samples and datasets look in Jupyter. They are plain text unless the layer above says."""

from collections.abc import Callable
from typing import Any

Bundle = dict[str, Any]
"""Content by MIME type."""
_render: Callable[[Any], Bundle] | None = None


def show_with(render: Callable[[Any], Bundle]) -> None:
    global _render
    _render = render


class Displayed:
    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> Bundle:
        return {"text/plain": repr(self), **(_render(self) if _render else {})}
