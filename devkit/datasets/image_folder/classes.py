"""The meaning of the values in label files, and the class files that labelling tools write.

The class files include CVAT's `labelmap.txt` and `label_colors.txt`, Roboflow's `_classes.csv`,
labelme's `class_names.txt` and the common `class_dict.csv`.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from devkit.core.taxonomy import IGNORE, Classes, Color, Taxonomy, as_taxonomy, parse_color
from devkit.datasets.image_folder.layout import Value, Values
from devkit.errors import MAX_SETTINGS_BYTES, RequestError, reading
from devkit.formats.text import decode_text, parse_json
from devkit.storage import File

ClassTable = dict[str, Values]
"""The stored numbers and colours of each class, by its name."""

BLACK = (0, 0, 0)
_USUALLY_IGNORED: tuple[int | Color, ...] = IGNORE, BLACK
CLASS_FILE = re.compile(
    r"(.*/)?(_?classes|class_?(names|dict(_seg)?|list|map)|labels|codes|label_?(map|colou?rs))\.(txt|csv)"
    r"|(.*/)?classes\.json",
    re.IGNORECASE,
)
_VOID = re.compile(r"\W*(ignored?|void|unlabell?ed|undefined|unknown)\W*", re.IGNORECASE)
_HEADINGS = {  # the headings that a class file's columns may have, the most likely first
    "name": ["name", "names", "classname", "classnames", "class", "classes", "label", "category"],
    "id": ["id", "classid", "labelid", "labelkey", "pixelvalue", "value", "index"],
    "color": ["color", "colour", "hex", "rgb"],
    **{band[0]: [band[0], band] for band in ("red", "green", "blue")},
}
_COLOR = re.compile("#[0-9a-fA-F]{6}")


@dataclass(frozen=True)
class Legend:
    """The mapping from the numbers and colours in label files to the class ids of a taxonomy."""

    taxonomy: Taxonomy
    numbers: dict[int, int]
    """The class id of each value in a grey label."""
    colors: dict[Color, int]
    """The class id of each colour in an RGB label."""
    assumed: frozenset[int | Color] = frozenset()
    """The values among 255 and black that are ignored by default, without a setting."""

    @classmethod
    def of(cls, classes: Classes | ClassTable, ignore: Values) -> Self:
        """Build the legend of some classes and of the stored values that are to be ignored.

        Returns:
            The legend. It also ignores 255 and black, unless a class has them.

        Raises:
            RequestError: Two classes have the same value, or only some have a colour or a number.
        """
        ignored = _parsed(ignore)
        table = (
            [_parsed(values) for values in classes.values()] if isinstance(classes, dict) else []
        )
        pairs = [(value, id_) for id_, values in enumerate(table) for value in values]
        kinds = {frozenset(map(type, values)) for values in table}
        if len(dict(pairs)) < len(pairs) or len(kinds) > 1 or not all(table):
            raise RequestError("classes must all be numbers or all be colours, and no two the same")
        numbers = {value: id_ for value, id_ in pairs if isinstance(value, int)}
        colors = {value: id_ for value, id_ in pairs if isinstance(value, tuple)}
        shown = {id_: color for color, id_ in reversed(colors.items())}
        if numbers == {255: 0, 0: 1} and not colors:  # so that predicted masks are read alike
            shown = {0: (255, 255, 255), 1: BLACK}
        named = as_taxonomy(classes, [shown[id_] for id_ in sorted(shown)])
        stated = {*numbers, *colors, *ignored} | (set() if colors else {BLACK})
        if not numbers and colors and all(len(set(color)) == 1 for color in colors):
            numbers = {color[0]: id_ for color, id_ in colors.items()}
        numbers = numbers or {id_: id_ for id_ in range(len(named))}
        if not colors:
            uses = Counter(named.colors)  # a colour that two classes share identifies neither
            dropped = [] if table else ignored
            unique = ((color, id_) for id_, color in enumerate(named.colors) if uses[color] == 1)
            colors = {color: IGNORE if id_ in dropped else id_ for color, id_ in unique}
        return cls(
            named,
            {IGNORE: IGNORE} | numbers | {n: IGNORE for n in ignored if isinstance(n, int)},
            {BLACK: IGNORE} | colors | {c: IGNORE for c in ignored if isinstance(c, tuple)},
            frozenset(value for value in _USUALLY_IGNORED if value not in {*stated, *numbers}),
        )

    @property
    def has_own_colors(self) -> bool:
        """Whether the classes have colours other than the defaults, which labels may then use."""
        return self.taxonomy.colors != Taxonomy("", self.taxonomy.names).colors


def renamed(table: ClassTable, names: Sequence[str]) -> ClassTable | None:
    """Assign the stored values of a class table to the class names that the user gave.

    If both have the same names, each name keeps its values. Otherwise a table of colours is
    assigned in order, provided that no name moves to another position.

    Returns:
        The new table, or None if the names are to be read as plain ids.
    """
    by_name = {name.casefold(): values for name, values in table.items()}
    wanted = [name.casefold() for name in names]
    if by_name.keys() == set(wanted):
        return {name: by_name[name.casefold()] for name in names}
    if len(names) != len(table) or colors_only(table) != table:
        return None
    is_moved = any(new in by_name and new != old for new, old in zip(wanted, by_name, strict=False))
    return None if is_moved else dict(zip(names, table.values(), strict=True))


def colors_only(table: ClassTable) -> ClassTable:
    """Reduce a class table to the classes that have a colour, each with its first colour."""
    found = (
        (name, [v for v in _parsed(values) if isinstance(v, tuple)])
        for name, values in table.items()
    )
    return {name: hex_color(colors[0]) for name, colors in found if colors}


def read_class_file(file: File) -> list[str] | ClassTable:
    """Read a class file as names in id order, or as a table if it gives numbers or colours."""
    with reading(file, "a class file"):
        content = file.read(MAX_SETTINGS_BYTES)
        if file.name.lower().endswith(".json"):
            return parse_json(content, list[str])
        lines = [line.strip() for line in decode_text(content).splitlines()]
        lines = [line for line in lines if line.strip(",;") and line != "__ignore__"]
        rows = list(_class_rows([line for line in lines if line[0] != "#" or _COLOR.match(line)]))
        if not any(values for _, values in rows):
            return list(as_taxonomy([name for name, _ in rows]).names)
        while not rows[0][1]:  # the line is a heading
            del rows[0]
        rows = [(n, v) for n, v in rows if not (v[:1] in ([IGNORE], [-1]) and _VOID.fullmatch(n))]
        table = {name: values if len(values) > 1 else values[0] for name, values in rows if values}
        if len(table) < len(rows):
            raise ValueError("each class needs a line with its own name, and a number or a colour")
        Legend.of(table, [])  # so that an error in the classes names this file
        return table


def _class_rows(lines: list[str]) -> Iterator[tuple[str, list[Value]]]:
    """Yield each class's name with its number, its colour, both or neither."""
    ends = [re.fullmatch(r"([^,;:\t]*[^\d,;:\s=])[\s=]+(\d+)", line) for line in lines]
    numbered = {match[1]: int(match[2]) for match in ends if match}
    if len(numbered) == len(lines):  # `sky 2`, but not `Car 1` beside `Car 2` or `bus`
        yield from ((name, list[Value]([number])) for name, number in numbered.items())
        return
    columns: dict[str, int] = {}
    for line, cells in zip(lines, map(_cells, lines), strict=True):
        headings = [re.sub("[ _]", "", cell.lower()) for cell in cells]
        found = {
            k: headings.index(w)
            for k, words in _HEADINGS.items()
            for w in words[::-1]
            if w in headings
        }
        if columns:
            yield _row_by_columns(cells, columns)
        elif (
            "name" in found and (len(found) > 1 or line == lines[0]) and not re.search(r"\d", line)
        ):
            columns = found
        elif re.fullmatch(r"[^:]*:\d+,\d+,\d+:.*", line):  # CVAT, whose names may be numbers
            yield cells[0], [hex_color(map(int, cells[1].split(",")))]
        elif len(lines) == 1 and not re.search(r"\d", line):
            yield from ((cell, []) for cell in cells if cell)
        else:
            yield _row_by_content(cells)


def _cells(line: str) -> list[str]:
    """Split a line of a class file into cells, at its delimiter or else around its numbers."""
    if delimiter := next((mark for mark in ":\t;," if mark in line), None):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:  # a name may end in a number, as in "Car 1", but not in three
        cells = re.split(
            r"(?<=\d)[.)]?\s+(?:[-=]\s+)?(?=\D)|\s+(?=#|\d+\s+\d+\s+\d+$)", line, maxsplit=2
        )
    return [re.sub(r"^(\d+)\.0*$", r"\1", cell.strip()) for cell in cells]


def _row_by_columns(cells: list[str], columns: dict[str, int]) -> tuple[str, list[Value]]:
    """Read a class from a row of a file whose header gives the position of each column."""
    if len(cells) <= max(columns.values()):
        raise ValueError(f"{', '.join(cells)[:80]!r} has fewer columns than the header")
    row = {heading: cells[place] for heading, place in columns.items()}
    values: list[Value] = [round(float(row["id"]))] if "id" in row else []
    if {*"rgb"} <= row.keys():
        values.append(hex_color(round(float(row[band])) for band in "rgb"))
    elif "color" in row:
        bands = re.fullmatch(r"\W*(\d+)\W+(\d+)\W+(\d+)\W*", row["color"])
        values.append(hex_color(map(int, bands.groups()) if bands else parse_color(row["color"])))
    return row["name"], values


def _row_by_content(cells: list[str]) -> tuple[str, list[Value]]:
    """Read a class from a row without a header. One integer is its number, and three a colour."""
    texts = [cell for cell in cells if re.search(r"[^\d\s,()\[\]-]", cell)]
    numbers = [int(n) for cell in cells if cell not in texts for n in re.findall(r"-?\d+", cell)]
    colors = list(filter(_COLOR.fullmatch, texts))
    names = [text for text in texts if text not in colors]
    if len(names) != 1 or len(numbers) not in (0, 1, 3, 4):
        raise ValueError(f"{', '.join(cells)[:80]!r} is not one name with a number or a colour")
    colors += [hex_color(numbers[-3:])] if len(numbers) > 1 else []
    return names[0], [*numbers[: len(numbers) % 3], *colors[:1]]


def _parsed(values: Values) -> list[int | Color]:
    """Parse one value or several. A text of up to five digits is a number, and not a colour."""
    return [
        int(v) if isinstance(v, int) or re.fullmatch(r"\s*\d{1,5}\s*", v) else parse_color(v)
        for v in (values if isinstance(values, list) else [values])
    ]


def hex_color(channels: Iterable[int]) -> str:
    """Format red, green and blue values from 0 to 255 as `#rrggbb`."""
    return f"#{bytes(channels).hex()}"
