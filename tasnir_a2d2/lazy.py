"""Public names that load on first use."""

import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

_EXPORT = re.compile(r"^    from (\w[\w.]*) import (\w+) as \2$", re.MULTILINE)


def loaders(module_file: str) -> dict[str, Callable[[], object]]:
    """For each `from HOME import NAME as NAME` that a module lists for type checkers.

    Reading that list here saves keeping a second one.
    """
    exports = _EXPORT.findall(Path(module_file).read_text(encoding="utf-8"))
    return {name: partial(_load, home, name) for home, name in exports}


def _load(home: str, name: str) -> object:
    return getattr(import_module(home), name)
