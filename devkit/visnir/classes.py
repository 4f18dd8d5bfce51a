"""What the values in label files mean."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Self

from devkit.errors import RequestError
from devkit.taxonomy import IGNORE, Color, Taxonomy, TaxonomyLike, parse_color, taxonomy
from devkit.visnir.layout import Value

Classes = Sequence[str] | TaxonomyLike
OWN_NAME = "custom"
BLACK = (0, 0, 0)


@dataclass(frozen=True)
class Legend:
    taxonomy: Taxonomy
    numbers: dict[int, int]
    """The id of each value in a grey label."""
    colors: dict[Color, int]

    @classmethod
    def of(cls, classes: Classes | dict[str, Value], ignore: Value | list[Value]) -> Self:
        ignored = [*map(_parsed, ignore if isinstance(ignore, list) else [ignore])]
        values = [*map(_parsed, classes.values())] if isinstance(classes, dict) else []
        if len(set(values)) < len(values) or len(set(map(type, values))) > 1:
            raise RequestError("classes must all be numbers or all be colours, and no two the same")
        named = _taxonomy(classes, [value for value in values if isinstance(value, tuple)])
        numbers = {IGNORE: IGNORE} | {n: id_ for id_, n in enumerate(_numbers(named, values))}
        numbers |= {value: IGNORE for value in ignored if isinstance(value, int)}
        uses = Counter(named.colors)  # a colour that two classes share says nothing
        colors = {BLACK: IGNORE} | {
            color: IGNORE if id_ in ignored and not values else id_
            for id_, color in enumerate(named.colors)
            if uses[color] == 1
        }
        colors |= {value: IGNORE for value in ignored if isinstance(value, tuple)}
        return cls(named, numbers, colors)

    @property
    def has_own_colors(self) -> bool:
        """Whether someone chose the colours, so that label files may be painted in them."""
        return self.taxonomy.colors != Taxonomy("", self.taxonomy.names).colors


def _parsed(value: Value) -> int | Color:
    if isinstance(value, str) and not (value.strip().isdecimal() and len(value.strip()) < 6):
        return parse_color(value)
    return int(value)


def _taxonomy(classes: Classes | dict[str, Value], colors: list[Color]) -> Taxonomy:
    if isinstance(classes, Taxonomy | str | PathLike):
        return taxonomy(classes)
    return Taxonomy(OWN_NAME, tuple(name.strip() for name in classes), tuple(colors))


def _numbers(named: Taxonomy, values: list[int | Color]) -> Sequence[int]:
    if values and all(isinstance(value, int) or len(set(value)) == 1 for value in values):
        return [value if isinstance(value, int) else value[0] for value in values]
    return range(len(named))
