"""The layout of an image folder: the settings and path patterns that a `dataset.toml` holds.

A folder without patterns in a `dataset.toml` gets its layout from `discovery`.
"""

import difflib
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from devkit.core.taxonomy import Classes, Taxonomy, as_taxonomy, built_in_taxonomies, parse_taxonomy
from devkit.errors import MAX_SETTINGS_BYTES, DataError, RequestError, reading
from devkit.formats.text import BACKSLASH_HINT, decode_text, parse_toml_table
from devkit.geometry.homography import Registration
from devkit.geometry.lens import Lens
from devkit.storage import File

ENDINGS = ("png", "jpg", "jpeg", "tif", "tiff")
NO_SPLIT = "all"
"""The split of the frames whose path names no split."""
UNLISTED = "other"
"""The split of the frames that no split list names."""
SPLITS = ("train", "val", "test")
_FIELD = re.compile(r"(\{[^{}]*\})")
# The usual names come first, so that `{split}{id}` does not split `train1` after the t.
_SPLIT = "training|train|validation|valid|val|testing|test|[^/]+?"
_FIELDS = {"{split}": _SPLIT, "{folder}": ".+", "{id}": ".+", "{id:19d}": r"\d{19}"}
_SAME_ENDINGS = dict.fromkeys(("jpg", "jpeg"), "jpe?g") | dict.fromkeys(("tif", "tiff"), "tiff?")

LAYOUT_FILE = "dataset.toml"
ROLES = ("image", "nir", "label")
"""The kinds of file that a frame can have."""
_PATTERN_KEYS = (*ROLES, "exclude", "polygons", "class_files", "split_lists", "signature")
_TABLES: dict[str, type[msgspec.Struct]] = {
    "registration": Registration,
    "image_lens": Lens,
    "nir_lens": Lens,
}

Bits = Annotated[int, msgspec.Meta(ge=8, le=16)]
Value = Annotated[int, msgspec.Meta(ge=0, le=65535)] | str
"""The value that a label file holds for a class: a number, or a colour as `#rrggbb`."""
Values = Value | list[Value]


def is_image(path: str) -> bool:
    """Return whether a path has the extension of a PNG, JPEG or TIFF file."""
    return path.rpartition(".")[2].lower() in ENDINGS and "." in path


def composed(text: str) -> str:
    """Normalise text to Unicode NFC, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class Pattern:
    """A path pattern such as `{split}/{id}_nir.png`, which matches in any letter case.

    `{folder}` and `{id}` may span folders. Together they make up the id of a frame.
    """

    text: str

    @classmethod
    def parse(cls, written: str, *, is_frame_file: bool = True) -> "Pattern":
        """Check and normalise a pattern. That of a frame's file needs an id and an extension."""
        text = _FIELD.sub(lambda name: name[0].lower().replace(" ", ""), composed(written.strip()))
        text = re.sub("/+", "/", text).removeprefix("./")
        if text.startswith(("/", "../", "~/")) or text[1:3] == ":/":
            raise RequestError(f"{written!r} must be a path inside the folder; it may use a link")
        for field in set(_FIELD.findall(text)).difference(_FIELDS):
            raise RequestError(
                f"{written!r} has {field}, but the fields are {{split}}, {{folder}} and {{id}}"
            )
        if not is_frame_file:
            return cls(f"{text}*" if text.endswith("/") else text)
        if "{id}" not in text:
            raise RequestError(f"{written!r} needs {{id}} where the file names differ")
        if not (is_image(text) or text.endswith(".*")):
            raise RequestError(f"{written!r} must end in .{', .'.join(ENDINGS)}, or .* for any")
        return cls(text)

    @property
    def strictness(self) -> int:
        """The number of literal characters. Of two patterns that fit a path, the stricter wins."""
        return len(_FIELD.sub("", self.text.rpartition(".")[0]))

    def match(self, path: str) -> tuple[str, str] | None:
        """Return the split and the id in a path (empty if absent), or None if it does not fit."""
        if not (found := self._regex.fullmatch(path)):
            return None
        split, folder, id_ = found.group("split", "folder", "id")
        return split, f"{folder}/{id_}" if folder and id_ else folder or id_

    def top_of(self, path: str) -> str | None:
        """Return the folder below which a path fits this pattern, or None if there is none."""
        found = self._regex_anywhere.fullmatch(path)
        return found[1] if found else None

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        stem, dot, ending = self.text.rpartition(".")
        if ending == "*" and "{id" in stem and "*" not in stem:
            end = rf"\.(?:{'|'.join(ENDINGS)})"
        elif dot and ending.lower() in _SAME_ENDINGS:
            end = rf"\.{_SAME_ENDINGS[ending.lower()]}"
        else:
            stem, end = self.text, ""
        return re.compile("".join(_regex_parts(stem)) + end, re.IGNORECASE)

    @cached_property
    def _regex_anywhere(self) -> re.Pattern[str]:
        return re.compile(f"((?:.*/)?){self._regex.pattern}", re.IGNORECASE)


def _regex_parts(stem: str) -> Iterable[str]:
    """Translate a pattern without its file extension into the parts of a regular expression."""
    seen = set()
    for part in _FIELD.split(stem):
        if part not in _FIELDS:
            yield ".*".join(map(re.escape, part.split("*")))
        else:
            name = part.strip("{}").partition(":")[0]
            yield f"(?P={name})" if name in seen else f"(?P<{name}>{_FIELDS[part]})"
            seen.add(name)
    # Empty groups stand for the absent fields, so that `match` can ask for all three.
    yield from (f"(?P<{name}>)" for name in ("split", "folder", "id") if name not in seen)


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of a `dataset.toml`. docs/vis-nir.md describes each key.

    Job manifests store a hash of the `repr`, so the names and the order of the fields must stay.
    """

    taxonomy: str | None = None
    classes: list[str] | dict[str, Values] | None = None
    ignore: Values = []
    image: str | list[str] = []
    nir: str | list[str] = []
    label: str | list[str] = []
    exclude: str | list[str] = []
    polygons: str | list[str] | None = None
    """The COCO or labelme files. If this or one of the next two is None, opening searches."""
    class_files: str | list[str] | None = None
    split_lists: str | list[str] | None = None
    signature: str | list[str] = []
    """The patterns of the files by which a known layout is recognised."""
    splits: dict[str, str] = {}
    """The name of each split, by its spelling in the paths, where the two differ."""
    bands: list[str] | None = None
    """The names of the bands of each image file, in their order there."""
    image_bits: Bits | None = None
    nir_bits: Bits | None = None
    image_white: Annotated[float, msgspec.Meta(gt=0, le=1e30)] | None = None
    """The stored value that stands for white, such as 10000 for scaled reflectance."""
    nir_white: Annotated[float, msgspec.Meta(gt=0, le=1e30)] | None = None
    orientation: Literal["upright", "stored"] | None = None
    """Whether a frame's files fit each other with their orientation tags applied, or without."""
    nir_channel: Literal["red", "green", "blue"] | None = None
    nir_stretch: bool = False
    registration: Registration | None = None
    image_lens: Lens | None = None
    nir_lens: Lens | None = None

    def __repr__(self) -> str:
        # The lenses are newer than the stored hashes, so they appear only if they are stated.
        return re.sub(r", image_lens=None, nir_lens=None\)$", ")", msgspec.Struct.__repr__(self))

    @property
    def has_nir_band(self) -> bool:
        """Whether NIR is a band of the image files, and not a file of its own."""
        return "nir" in map(str.lower, self.bands or ())

    def patterns(self, key: str) -> list[Pattern]:
        """Parse the patterns of one key, such as `image` or `exclude`."""
        written = getattr(self, key) or []
        texts = [written] if isinstance(written, str) else written
        return [Pattern.parse(text, is_frame_file=key in ROLES) for text in texts]

    def files(self, key: str, paths: Sequence[str]) -> list[str]:
        """Return the paths that fit one of a key's patterns."""
        patterns = self.patterns(key)
        return [path for path in paths if any(pattern.match(path) for pattern in patterns)]

    def completed(self, found: "Layout") -> "Layout":
        """Add this layout's settings to a discovered layout. Where both have a key, this wins."""
        given = {key: getattr(self, key) for key in msgspec.to_builtins(self)}
        given |= {"splits": found.splits | self.splits}
        given |= {"exclude": [p.text for one in (self, found) for p in one.patterns("exclude")]}
        if self.classes is not None or self.taxonomy is not None:
            given |= {"classes": self.classes, "taxonomy": self.taxonomy}
        return msgspec.structs.replace(found, **given)

    def with_classes(self, classes: Classes | dict[str, Values]) -> "Layout":
        """Return this layout with other classes, in a form that a `dataset.toml` can hold."""
        if isinstance(classes, dict):
            return msgspec.structs.replace(self, taxonomy=None, classes=classes)
        if (named := as_taxonomy(classes)).name in built_in_taxonomies():
            return msgspec.structs.replace(self, taxonomy=named.name, classes=None)
        return msgspec.structs.replace(self, taxonomy=None, classes=list(named.names))

    def under(self, *folders: str) -> "Layout":
        """Return this layout with each pattern placed below each of these folders."""
        keys = (key for key in _PATTERN_KEYS if getattr(self, key) is not None)
        moved = {k: [top + p.text for top in folders for p in self.patterns(k)] for k in keys}
        return msgspec.structs.replace(self, **moved)

    def lines(self, *keys: str) -> list[str]:
        """Format the given keys as lines of TOML. The default is every key that is set."""
        values = msgspec.to_builtins(self)
        for key in _PATTERN_KEYS:
            if isinstance(patterns := values.get(key), list) and len(patterns) == 1:
                values[key] = patterns[0]
        return [f"{key} = {_as_toml(values[key])}" for key in keys or values if key in values]

    def as_advice(self) -> str:
        """Write the end of an error message, which offers this layout as a `dataset.toml`."""
        text = "\n".join(f"    {line}" for line in self.lines())
        option = ", in place of any --classes" * bool(self.classes or self.taxonomy)
        return f"Save this as {LAYOUT_FILE} in the folder{option}, and correct it:\n\n{text}"


class LayoutError(DataError):
    """An error in how a folder is described. `suggestion` is a layout that may solve it."""

    def __init__(self, file: object, cause: str, suggestion: Layout) -> None:
        super().__init__(file, cause)
        self.args = (*self.args, suggestion)  # so that it pickles
        self.suggestion = suggestion

    def __str__(self) -> str:
        return f"{super().__str__()}. {self.suggestion.as_advice()}"


def read_layout(file: File) -> Layout:
    """Read a `dataset.toml`. The patterns of the result start at the root of the file's store."""
    with reading(file, "TOML"):
        table = parse_toml_table(text := decode_text(file.read(MAX_SETTINGS_BYTES)))
    with reading(file):
        table = _with_known_keys(table, Layout)
        for key, kind in _TABLES.items():
            if isinstance(table.get(key), dict):
                table[key] = _with_known_keys(table[key], kind, key)
        for key in table.keys() & {*_PATTERN_KEYS, "taxonomy"}:
            table[key] = _with_forward_slashes(table[key], key, text)
        layout = msgspec.convert(table, Layout, strict=False)
        layout = layout.under(file.path.removesuffix(file.name))
    if layout.classes is not None and layout.taxonomy is not None:
        raise DataError(file, "has both classes and taxonomy; keep one")
    return layout


def _with_forward_slashes(value: object, key: str, text: str) -> object:
    """Convert the Windows paths in the parsed value of a key. `text` is the whole TOML file."""
    if isinstance(value, list):
        return [_with_forward_slashes(item, key, text) for item in value]
    if not isinstance(value, str):
        return value
    if re.search(r"[\b\t\n\f\r]", value):  # "data\train_{id}.png" is valid TOML, with a tab
        start = re.search(rf"(?im)^[ \t\"']*{key.replace('_', '[-_]')}\b", text)
        line = text.count("\n", 0, start.start() if start else 0) + 1
        raise RequestError(f"{key} (at line {line}) has a control character. {BACKSLASH_HINT}")
    return value.replace("\\", "/")


def read_taxonomy(description: File, written: str) -> Taxonomy:
    """Read the taxonomy file that a `dataset.toml` names, from the same folder, tar or bucket."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(description.path), written))
    with reading(file := File(description.store, path), "a taxonomy"):
        return parse_taxonomy(file.name.rpartition(".")[0], file.read(MAX_SETTINGS_BYTES))


def normalised_key(written: str) -> str:
    """Return a key of a `dataset.toml` in lower case, with underscores for hyphens."""
    return written.lower().replace("-", "_")


def _with_known_keys(
    table: dict[str, Any], kind: type[msgspec.Struct], name: str = ""
) -> dict[str, Any]:
    """Normalise the keys of the table `name`, and refuse those that `kind` lacks."""
    known, cleaned = kind.__struct_fields__, dict[str, Any]()
    for written, value in table.items():
        key = normalised_key(written)
        if key in cleaned:
            raise RequestError(f"has the key {key!r} twice")
        if key not in known:
            hint = _unknown_key_hint(key, known, name)
            raise RequestError(f"has the unknown key {written!r}. {hint}")
        if key == "classes" and isinstance(value, dict):
            for stray in {"ignore", *ROLES}.intersection(value):
                raise RequestError(f"has {stray} among the classes. Move it above [classes]")
        if key == "distortion" and isinstance(value, list):  # OpenCV prints a row or a column
            value = [n for item in value for n in (item if isinstance(item, list) else [item])]
        cleaned[key] = value
    return cleaned


def _unknown_key_hint(key: str, known: tuple[str, ...], table: str) -> str:
    if key in Layout.__struct_fields__:
        return f"Move it above [{table}]"
    close = difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}"


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        entries = (f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items())
        return f"{{ {', '.join(entries)} }}"
    return json.dumps(value, ensure_ascii=False)
