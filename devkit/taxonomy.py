"""Class lists, and the mappings between them."""

import colorsys
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from pathlib import Path

import msgspec
import numpy as np

from devkit.arrays import UInt8s
from devkit.errors import RequestError, reading, unknown
from devkit.limits import MAX_SETTINGS_BYTES
from devkit.storage.folder import file_at, names_a_file
from devkit.text import parse_toml

IGNORE = 255
"""The id of a pixel or point that has no class."""
Color = tuple[int, int, int]
_BUILT_IN = Path(__file__).parent / "data" / "taxonomies"


@dataclass(frozen=True)
class Taxonomy:
    """Class names in id order. Id 255 is never a class: it means ignore.

    `mapping` says how labels of other taxonomies become these: for each such taxonomy's name,
    the class here that each class there turns into, or `"ignore"`. A class that both have by
    name needs no entry, and `"*"` stands for all other classes.
    """

    name: str
    names: tuple[str, ...]
    colors: tuple[Color, ...] = ()
    mapping: Mapping[str, Mapping[str, str]] = field(default_factory=dict, hash=False, repr=False)

    def __post_init__(self) -> None:
        names = tuple(self.names)
        colors = tuple(map(tuple, self.colors)) or tuple(map(_distinct_color, range(len(names))))
        object.__setattr__(self, "names", names)
        object.__setattr__(self, "colors", colors)
        if not 0 < len(names) <= IGNORE or len(set(names)) < len(names):
            raise RequestError(f"Taxonomy {self.name!r} needs 1 to 255 classes, each named once.")
        if len(colors) != len(names):
            raise RequestError(f"Taxonomy {self.name!r} needs one colour for each class.")
        for targets in self.mapping.values():
            for target in set(targets.values()) - {"ignore"}:
                self.index(target)

    def __len__(self) -> int:
        return len(self.names)

    def index(self, name: str) -> int:
        """The id of a class."""
        if name not in self.names:
            raise unknown(f"{self.name} class", name, self.names)
        return self.names.index(name)

    @property
    def palette(self) -> UInt8s:
        """(256, 3) RGB by id, black for ignore, so that `palette[label]` is a picture."""
        palette = np.zeros((256, 3), np.uint8)
        palette[: len(self)] = self.colors
        return palette

    def lookup_from(self, source: "Taxonomy") -> UInt8s:
        """(256,) table that turns ids of `source` into ids of this taxonomy."""
        if source.name not in self.mapping and not {*source.names} <= {*self.names}:
            for step in self._steps_from(source):
                return self.lookup_from(step)[step.lookup_from(source)]
        renamed = self.mapping.get(source.name, {})
        for name in renamed.keys() - {"*"}:
            source.index(name)
        targets = [renamed.get(name) or self._by_default(name, renamed) for name in source.names]
        if unmapped := [name for name in targets if name not in (*self.names, "ignore")]:
            raise RequestError(
                f"Taxonomy {self.name!r} does not say what becomes of these {source.name} classes: "
                f"{', '.join(unmapped)}. Map each under [from.{source.name}] to a class or to "
                f"'ignore'. It has tables for: {', '.join(self.mapping) or 'none'}."
            )
        table = np.full(256, IGNORE, np.uint8)
        table[: len(source)] = [self.index(t) if t in self.names else IGNORE for t in targets]
        return table

    def _by_default(self, name: str, renamed: Mapping[str, str]) -> str:
        """`*` does not take `Car 2` from a taxonomy that has `car`: that is likely an oversight."""
        is_akin = _stem(name) in map(_stem, self.names)
        return name if is_akin else renamed.get("*", name)

    def _steps_from(self, source: "Taxonomy") -> list["Taxonomy"]:
        """The built-in taxonomies through which labels of `source` can reach this one."""
        known = [taxonomy(name) for name in self.mapping if name in built_in_taxonomies()]
        if not self.mapping and source.name == "a2d2-55":  # a plain list of names
            merged = [step for step in map(taxonomy, built_in_taxonomies()) if step.mapping]
            known = [max(merged, key=lambda step: len({*step.names} & {*self.names}))]
        return [step for step in known if source.name in step.mapping or step._steps_from(source)]


TaxonomyLike = Taxonomy | str | PathLike[str]


class _TaxonomyFile(msgspec.Struct, forbid_unknown_fields=True):
    classes: list[str] | dict[str, str]
    mapping: dict[str, dict[str, str]] = msgspec.field(name="from", default_factory=dict)


def built_in_taxonomies() -> Sequence[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def taxonomy(which: TaxonomyLike) -> Taxonomy:
    """A built-in taxonomy by name, or a user's from its TOML file."""
    if isinstance(which, Taxonomy):
        return which
    if isinstance(which, str) and which.lower() in built_in_taxonomies():
        return _built_in(which.lower())
    if not isinstance(which, str | PathLike):
        raise RequestError(f"{which!r} is no taxonomy. Make one with ta.Taxonomy(name, names).")
    path = Path(which).expanduser()
    if not names_a_file(path):
        raise unknown("taxonomy", str(which), [*built_in_taxonomies(), "the path of a TOML file"])
    return _read(path)


@cache
def _built_in(name: str) -> Taxonomy:
    return _read(_BUILT_IN / f"{name}.toml")


def _read(path: Path) -> Taxonomy:
    with reading(path, "a taxonomy"):
        return parse_taxonomy(path.stem, file_at(path).read(MAX_SETTINGS_BYTES))


def parse_taxonomy(name: str, content: bytes) -> Taxonomy:
    """From the bytes of a TOML file."""
    file = parse_toml(content, _TaxonomyFile)
    colors = file.classes.values() if isinstance(file.classes, dict) else ()
    return Taxonomy(name, (*file.classes,), (*map(parse_color, colors),), file.mapping)


def parse_color(text: str) -> Color:
    if not re.fullmatch(r"#?[0-9a-fA-F]{6}", text.strip()):
        raise RequestError(f"{text!r} is no colour of the form #rrggbb.")
    red, green, blue = bytes.fromhex(text.strip().lstrip("#"))
    return red, green, blue


def _stem(name: str) -> str:
    return name.casefold().rstrip(" 0123456789")


def _distinct_color(index: int) -> Color:
    """Golden-ratio steps keep neighbouring ids far apart in hue."""
    rgb = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.75, (0.95, 0.7, 0.85)[index % 3])
    red, green, blue = (round(255 * channel) for channel in rgb)
    return red, green, blue
