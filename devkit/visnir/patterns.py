"""Path patterns such as `{split}/{id}_nir.png`."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from devkit.errors import RequestError

ENDINGS = ("png", "jpg", "jpeg", "tif", "tiff")
NO_SPLIT = "all"
_FIELD = re.compile(r"(\{[^{}]*\})")
_FIELDS = {"{split}": "[^/]+?", "{folder}": ".+", "{id}": ".+"}
_SAME_ENDINGS = dict.fromkeys(("jpg", "jpeg"), "jpe?g") | dict.fromkeys(("tif", "tiff"), "tiff?")


def is_image(path: str) -> bool:
    return path.rpartition(".")[2].lower() in ENDINGS and "." in path


def composed(text: str) -> str:
    """macOS stores an accent apart from its letter; other systems and keyboards do not."""
    return unicodedata.normalize("NFC", text)


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts `frame2` before `frame10`."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], text


@dataclass(frozen=True)
class Pattern:
    """Letter case does not matter. `{folder}` and `{id}` may span folders, and make up the id."""

    text: str

    @classmethod
    def parse(cls, typed: str) -> "Pattern":
        text = _FIELD.sub(lambda field: field[0].lower().replace(" ", ""), composed(typed.strip()))
        text = re.sub("/+", "/", text).removeprefix("./")
        if text.startswith(("/", "../", "~/")) or text[1:3] == ":/":
            raise RequestError(f"{typed!r} must be a path inside the folder; link other folders in")
        for field in set(_FIELD.findall(text)).difference(_FIELDS):
            raise RequestError(f"{typed!r} has {field}; patterns know {', '.join(_FIELDS)}")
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
        return fields.get("split"), "/".join(filter(None, (fields.get("folder"), fields["id"])))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        stem, _, ending = self.text.rpartition(".")
        endings = "|".join(ENDINGS) if ending == "*" else _SAME_ENDINGS.get(ending.lower(), ending)
        return re.compile(rf"{''.join(_expressions(stem))}\.(?:{endings})", re.IGNORECASE)


def _expressions(stem: str) -> Iterable[str]:
    seen = set()
    for part in _FIELD.split(stem):
        if part not in _FIELDS:
            yield re.escape(part)
        else:
            yield f"(?P={part[1:-1]})" if part in seen else f"(?P<{part[1:-1]}>{_FIELDS[part]})"
            seen.add(part)
