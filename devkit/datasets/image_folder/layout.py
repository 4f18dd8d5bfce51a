"""What a `dataset.toml` says. Folders without one get a layout from `discovery`.

Path patterns such as `{split}/{id}_nir.png`.
"""

import difflib
import json
import posixpath
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from devkit.core.taxonomy import Taxonomy, parse_taxonomy
from devkit.errors import MAX_SETTINGS_BYTES, DataError, RequestError, reading
from devkit.geometry.homography import Registration
from devkit.storage import File

ENDINGS = ("png", "jpg", "jpeg", "tif", "tiff")
NO_SPLIT = "all"
UNLISTED = "other"
"""The split of the frames that no split list names."""
SPLITS = ("train", "val", "test")
_FIELD = re.compile(r"(\{[^{}]*\})")
# The usual names come first, so that `{split}{id}` does not split `train1` after the t.
_SPLIT = "training|train|validation|valid|val|testing|test|[^/]+?"
_FIELDS = {"{split}": _SPLIT, "{folder}": ".+", "{id}": ".+", "{id:19d}": r"\d{19}"}
_SAME_ENDINGS = dict.fromkeys(("jpg", "jpeg"), "jpe?g") | dict.fromkeys(("tif", "tiff"), "tiff?")


def is_image(path: str) -> bool:
    return path.rpartition(".")[2].lower() in ENDINGS and "." in path


def composed(text: str) -> str:
    """macOS stores an accent apart from its letter; other systems and keyboards do not."""
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class Pattern:
    """Letter case does not matter. `{folder}` and `{id}` may span folders, and make up the id."""

    text: str

    @classmethod
    def parse(cls, typed: str, *, is_picture: bool = True) -> "Pattern":
        """Check a pattern. One that is not for a frame's pictures needs no id, and may have `*`."""
        text = _FIELD.sub(lambda field: field[0].lower().replace(" ", ""), composed(typed.strip()))
        text = re.sub("/+", "/", text).removeprefix("./")
        if text.startswith(("/", "../", "~/")) or text[1:3] == ":/":
            raise RequestError(f"{typed!r} must be a path inside the folder; link other folders in")
        for field in set(_FIELD.findall(text)).difference(_FIELDS):
            raise RequestError(
                f"{typed!r} has {field}; patterns know {{split}}, {{folder}} and {{id}}"
            )
        if not is_picture:
            return cls(f"{text}*" if text.endswith("/") else text)
        if "{id}" not in text:
            raise RequestError(f"{typed!r} needs {{id}} where the file names differ")
        if not (is_image(text) or text.endswith(".*")):
            raise RequestError(f"{typed!r} must end in .{', .'.join(ENDINGS)}, or .* for any")
        return cls(text)

    @property
    def strictness(self) -> int:
        """Of two patterns that fit a path, the one that spells out more of it is meant."""
        return len(_FIELD.sub("", self.text.rpartition(".")[0]))

    def match(self, path: str) -> tuple[str | None, str] | None:
        """The split and the id, if the path fits."""
        if not (found := self._regex.fullmatch(path)):
            return None
        fields = found.groupdict()
        return fields.get("split"), "/".join(filter(None, (fields.get("folder"), fields.get("id"))))

    def top_of(self, path: str) -> str | None:
        """Return the folder under which the path fits, if there is one."""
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
        return re.compile("".join(_expressions(stem)) + end, re.IGNORECASE)

    @cached_property
    def _regex_anywhere(self) -> re.Pattern[str]:
        return re.compile(f"((?:.*/)?){self._regex.pattern}", re.IGNORECASE)


def _expressions(stem: str) -> Iterable[str]:
    seen = set()
    for part in _FIELD.split(stem):
        if part not in _FIELDS:
            yield ".*".join(map(re.escape, part.split("*")))
        else:
            name = part.strip("{}").partition(":")[0]
            yield f"(?P={name})" if name in seen else f"(?P<{name}>{_FIELDS[part]})"
            seen.add(name)


NAME = "dataset.toml"
ROLES = ("image", "nir", "label")
_PATTERN_KEYS = (*ROLES, "exclude", "polygons", "class_files", "split_lists", "signature")
_PATH_BACKSLASH = re.compile(r'\\\\|\\(?!u[0-9a-fA-F]{4}|")')

Bits = Annotated[int, msgspec.Meta(ge=8, le=16)]
Value = Annotated[int, msgspec.Meta(ge=0, le=65535)] | str
"""What a label file holds for a class: a number, or a colour as `#rrggbb`."""
Values = Value | list[Value]


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    taxonomy: str | None = None
    classes: list[str] | dict[str, Values] | None = None
    ignore: Values = []
    image: str | list[str] = []
    nir: str | list[str] = []
    label: str | list[str] = []
    exclude: str | list[str] = []
    polygons: str | list[str] | None = None
    """COCO or labelme files. Like the next two, they are looked for if this is None."""
    class_files: str | list[str] | None = None
    split_lists: str | list[str] | None = None
    signature: str | list[str] = []
    """The files by which a known layout is recognised."""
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

    def patterns(self, role: str) -> list[Pattern]:
        typed = getattr(self, role) or []
        texts = [typed] if isinstance(typed, str) else typed
        return [Pattern.parse(text, is_picture=role in ROLES) for text in texts]

    def files(self, key: str, paths: Sequence[str]) -> list[str]:
        """Return the paths that fit one of a key's patterns."""
        patterns = self.patterns(key)
        return [path for path in paths if any(pattern.match(path) for pattern in patterns)]

    def completed(self, found: "Layout") -> "Layout":
        """Its settings, on the patterns that were found. Classes named here replace those there."""
        given = {key: getattr(self, key) for key in msgspec.to_builtins(self)}
        given |= {"splits": found.splits | self.splits}
        given |= {"exclude": [p.text for one in (self, found) for p in one.patterns("exclude")]}
        if self.classes is not None or self.taxonomy is not None:
            given |= {"classes": self.classes, "taxonomy": self.taxonomy}
        return msgspec.structs.replace(found, **given)

    def under(self, *folders: str) -> "Layout":
        """As seen from above the folders that it describes."""
        keys = (key for key in _PATTERN_KEYS if getattr(self, key) is not None)
        moved = {k: [top + p.text for top in folders for p in self.patterns(k)] for k in keys}
        return msgspec.structs.replace(self, **moved)

    def lines(self, *keys: str) -> list[str]:
        """As TOML; all of it, or some keys."""
        values = msgspec.to_builtins(self)
        for key in _PATTERN_KEYS:
            if isinstance(patterns := values.get(key), list) and len(patterns) == 1:
                values[key] = patterns[0]
        return [f"{key} = {_toml(values[key])}" for key in keys or values if key in values]

    def as_advice(self, *more: str) -> str:
        """The end of an error message."""
        text = "\n".join(f"    {line}" for line in (*self.lines(), *more))
        option = ", in place of any --classes" * bool(self.classes or self.taxonomy)
        return f"Save this as {NAME} in the folder{option}, and correct it:\n\n{text}"


class LayoutError(DataError):
    """A folder cannot be read as it is described. `suggestion` is a description that may do."""

    def __init__(self, file: object, cause: str, suggestion: Layout) -> None:
        super().__init__(file, cause)
        self.args = (*self.args, suggestion)  # so that it pickles
        self.suggestion = suggestion

    def __str__(self) -> str:
        return f"{super().__str__()}. {self.suggestion.as_advice()}"


def read_layout(file: File) -> Layout:
    with reading(file, "TOML"):
        # In TOML, the backslashes of "{split}\nir\{id}.png" would be a line break and an error.
        text = _PATH_BACKSLASH.sub("/", file.read(MAX_SETTINGS_BYTES).decode("utf-8-sig"))
        table = tomllib.loads(text)
    with reading(file):
        table = _with_known_keys(table, Layout)
        if isinstance(table.get("registration"), dict):
            table["registration"] = _with_known_keys(table["registration"], Registration)
        layout = msgspec.convert(table, Layout, strict=False)
        layout = layout.under(file.path.removesuffix(file.name))
    if layout.classes is not None and layout.taxonomy is not None:
        raise DataError(file, "has both classes and taxonomy; keep one")
    return layout


def read_taxonomy(description: File, typed: str) -> Taxonomy:
    """The file that a description names, which may lie in the same archive or bucket."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(description.path), typed))
    with reading(file := File(description.store, path), "a taxonomy"):
        return parse_taxonomy(file.name.rpartition(".")[0], file.read(MAX_SETTINGS_BYTES))


def _with_known_keys(table: dict[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    known, cleaned = kind.__struct_fields__, dict[str, Any]()
    for typed, value in table.items():
        key = typed.lower().replace("-", "_")
        if key in cleaned:
            raise RequestError(f"has the key {key!r} twice")
        if key not in known:
            raise RequestError(f"has the unknown key {typed!r}. {_hint(key, known)}")
        if key == "classes" and isinstance(value, dict):
            for stray in {"ignore", *ROLES}.intersection(value):
                raise RequestError(f"has {stray} among the classes. Move it above [classes]")
        cleaned[key] = value
    return cleaned


def _hint(key: str, known: tuple[str, ...]) -> str:
    if key in Layout.__struct_fields__:
        return "Move it above [registration]"
    close = difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(key)} = {_toml(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)
