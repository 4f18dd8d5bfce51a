"""Taxonomies: lists of classes with their colours, and the mappings between them."""

import colorsys
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from pathlib import Path

import msgspec
import numpy as np

from devkit.arrays import UInt8s
from devkit.errors import MAX_SETTINGS_BYTES, RequestError, UnknownClassError, reading, unknown
from devkit.formats.text import parse_toml
from devkit.storage.folder import file_at, names_a_file

IGNORE = 255
"""The id of a pixel or point that has no class."""
Color = tuple[int, int, int]
_BUILT_IN = Path(__file__).parents[1] / "data" / "taxonomies"


@dataclass(frozen=True)
class Taxonomy:
    """A list of classes. The id 255 is never a class: it means ignore.

    Attributes:
        name: The name by which the `mapping` of another taxonomy refers to this one.
        names: The class names in id order.
        colors: The RGB colour of each class, in 0..255. The default is a set of distinct colours.
        mapping: For the name of each other taxonomy, the class here that each class there becomes,
            or `"ignore"`. A class that both have by name needs no entry, and `"*"` stands for all
            other classes.

    Raises:
        RequestError: There are no classes or more than 255, a name is repeated, the number of
            colours differs, or `mapping` names an unknown class.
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
        """Look up a class.

        Args:
            name: One of `names`.

        Returns:
            The class id.

        Raises:
            RequestError: There is no such class.
        """
        if name not in self.names:
            raise RequestError(unknown(f"{self.name} class", name, self.names))
        return self.names.index(name)

    @property
    def palette(self) -> UInt8s:
        """The (256, 3) RGB colour of each id, black for ignore. `palette[label]` is an image."""
        palette = np.zeros((256, 3), np.uint8)
        palette[: len(self)] = self.colors
        return palette

    def lookup_from(self, source: "Taxonomy") -> UInt8s:
        """Build the table that converts the ids of another taxonomy into this one's.

        Args:
            source: The taxonomy of the labels to convert.

        Returns:
            A (256,) uint8 table, to be used as `table[label]`.

        Raises:
            RequestError: `mapping` does not cover every class of `source`.
        """
        if source.name not in self.mapping and not {*source.names} <= {*self.names}:
            for step in self._steps_from(source) if self.mapping else self._most_similar(source):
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
        """Apply `*`, but not to `Car 2` if there is a class `car`, which is likely an oversight."""
        is_akin = _stem(name) in map(_stem, self.names)
        return name if is_akin else renamed.get("*", name)

    def _steps_from(self, source: "Taxonomy") -> list["Taxonomy"]:
        """List the built-in taxonomies through which labels of `source` can reach this one."""
        known = [taxonomy(name) for name in self.mapping if name in built_in_taxonomies()]
        return [step for step in known if step._maps(source)]

    def _most_similar(self, source: "Taxonomy") -> list["Taxonomy"]:
        """For a plain list of names, pick the built-in taxonomy that has the most of them."""
        known = [step for step in map(taxonomy, built_in_taxonomies()) if step._maps(source)]
        return sorted(known, key=lambda step: -len({*step.names} & {*self.names}))[:1]

    def _maps(self, source: "Taxonomy") -> bool:
        return source.name in self.mapping or bool(self._steps_from(source))


TaxonomyLike = Taxonomy | str | PathLike[str]
Classes = Sequence[str] | TaxonomyLike
OWN_NAME = "custom"
"""The name of a taxonomy that was given as a list of classes."""


class _TaxonomyFile(msgspec.Struct, forbid_unknown_fields=True):
    classes: list[str] | dict[str, str]
    mapping: dict[str, dict[str, str]] = msgspec.field(name="from", default_factory=dict)


def built_in_taxonomies() -> Sequence[str]:
    """List the names that `taxonomy` takes."""
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def taxonomy(which: TaxonomyLike) -> Taxonomy:
    """Load a taxonomy.

    Args:
        which: A built-in name such as `cityscapes`, the path of a TOML file, or a `Taxonomy`.

    Returns:
        The taxonomy.

    Raises:
        RequestError: The name is unknown.
        DataError: The file is invalid.
    """
    if isinstance(which, Taxonomy):
        return which
    if isinstance(which, str) and which.lower() in built_in_taxonomies():
        return _built_in(which.lower())
    if not isinstance(which, str | PathLike):
        raise RequestError(f"{which!r} is not a taxonomy. Use ta.Taxonomy(name, names).")
    path = Path(which).expanduser()
    if not names_a_file(path):
        raise RequestError(
            unknown("taxonomy", str(which), [*built_in_taxonomies(), "the path of a TOML file"])
        )
    return _read(path)


def as_taxonomy(classes: Iterable[str] | TaxonomyLike, colors: Sequence[Color] = ()) -> Taxonomy:
    """Return the taxonomy that is named, or make one from class names in id order."""
    if isinstance(classes, Taxonomy | str | PathLike):
        return taxonomy(classes)
    return Taxonomy(OWN_NAME, tuple(name.strip() for name in classes), tuple(colors))


@cache
def _built_in(name: str) -> Taxonomy:
    return _read(_BUILT_IN / f"{name}.toml")


def _read(path: Path) -> Taxonomy:
    with reading(path, "a taxonomy"):
        return parse_taxonomy(path.stem, file_at(path).read(MAX_SETTINGS_BYTES))


def parse_taxonomy(name: str, content: bytes) -> Taxonomy:
    """Parse the bytes of a TOML file."""
    file = parse_toml(content, _TaxonomyFile)
    colors = file.classes.values() if isinstance(file.classes, dict) else ()
    return Taxonomy(name, (*file.classes,), (*map(parse_color, colors),), file.mapping)


def parse_color(text: str) -> Color:
    """Parse a colour of the form `#rrggbb`."""
    if not re.fullmatch(r"#?[0-9a-fA-F]{6}", text.strip()):
        raise RequestError(f"{text!r} is not a colour of the form #rrggbb.")
    red, green, blue = bytes.fromhex(text.strip().lstrip("#"))
    return red, green, blue


def _stem(name: str) -> str:
    return name.casefold().rstrip(" 0123456789")


def _distinct_color(index: int) -> Color:
    """Pick a hue by golden-ratio steps, which keep neighbouring ids far apart."""
    rgb = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.75, (0.95, 0.7, 0.85)[index % 3])
    red, green, blue = (round(255 * channel) for channel in rgb)
    return red, green, blue


def ids_from_colors(rgb: UInt8s, ids: Mapping[Color, int], file: object, top: int = 0) -> UInt8s:
    """Convert a colour label to class ids. Only each run of equal pixels is looked up.

    Args:
        rgb: The (H, W, 3) label.
        ids: The class id of each colour.
        file: The file that an error names.
        top: The row of the file at which `rgb` starts.

    Returns:
        (H, W) class ids.

    Raises:
        UnknownClassError: A colour has no class.
    """
    flat = rgb.reshape(-1)
    changed = np.flatnonzero(flat[3:] != flat[:-3]) // 3 + 1
    starts = np.concatenate([[0], changed[np.diff(changed, prepend=0) > 0]])
    found = _packed(rgb.reshape(-1, 3)[starts])
    colors = sorted(ids)
    known = _packed(np.array(colors, np.uint8))
    places = np.searchsorted(known, found).clip(max=len(known) - 1)
    lengths = np.diff(starts, append=flat.size // 3)
    if (strange := known[places] != found).any():
        row, column = divmod(int(starts[strange][0]), rgb.shape[1])
        raise UnknownClassError(
            file,
            f"has the unknown colour #{found[strange][0]:06x} at ({column}, {top + row}), and "
            f"{lengths[strange].sum():,} pixels of no class in all. Was it resized, "
            "undistorted or saved lossily? Use the original label",
        )
    run_ids = np.array([ids[color] for color in colors], np.uint8)[places]
    return np.repeat(run_ids, lengths).reshape(rgb.shape[:2])


def _packed(colors: UInt8s) -> np.ndarray:
    return colors @ np.array([1 << 16, 1 << 8, 1], np.int32)
