"""Path patterns such as `{split}/{id}_nir.png`."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from devkit.errors import RequestError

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


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts `frame2` before `frame10`."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], text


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
