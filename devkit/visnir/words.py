"""What the words in a path say about a file."""

import re
from dataclasses import dataclass
from itertools import groupby

_WORDS = {
    "image": "vis visible rgb",
    "nir": "nir ir infrared nearinfrared",
    "ids": "ids id labelids labelid",
    "label": "label labels gt gtfine groundtruth mask masks annotation annotations annot seg "
    "semantic segmentation",
    "color": "color colors colour colours",
    "other": "depth disparity instance instances instanceids ndvi evi overlay overlays",
    "plain": "image images img imgs",
    "aside": "near aligned registered",
    "train": "train training",
    "val": "val valid validation",
    "test": "test testing",
}
MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}
SPLITS = ("train", "val", "test")
_TOKEN = re.compile(r"(?i:tas[-_ ]?nir)|[^\W\d_]+|\d+|[\W_]")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_EDGES = re.compile(r"([\W_]*)(.*?)([\W_]*)", re.DOTALL)


@dataclass(frozen=True)
class Reading:
    kind: str
    """image, nir, ids, label, painted (a colour label), color, other, or plain."""
    pattern: str
    split: str | None
    """As the path spells it."""


def read_path(path: str, top: str, *, split_anywhere: bool) -> Reading:
    """`top` is the folder that holds every file; its words tell no two of them apart."""
    stem, _, ending = path.rpartition(".")
    above, below = _tokens(top), _tokens(stem.removeprefix(top))
    words = (*below, *above[::-1]) if split_anywhere else _folder_words(stem)
    split = next((word for word in words if MEANINGS.get(word.lower()) in SPLITS), None)
    marked = [_marked(token, split) for token in below]
    start = "".join("{split}" if token == split else token for token in above)
    meanings = [MEANINGS[t.lower()] for t, mark in zip(below, marked, strict=True) if mark]
    return Reading(_kind(meanings), f"{start}{_pattern(below, marked)}.{ending.lower()}", split)


def _tokens(text: str) -> list[str]:
    """`nirImages` is two words. It takes known words alone, so that random names stay whole."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        parts = [token] if token.lower() in MEANINGS else _HUMP.split(token)
        tokens += parts if all(part.lower() in MEANINGS for part in parts) else [token]
    return tokens


def _folder_words(path: str) -> list[str]:
    """Of the folders that are named with known words alone."""
    folders = [re.findall(r"[^\W_]+", folder) for folder in path.split("/")[:-1]]
    return [w for words in folders if all(w.lower() in MEANINGS for w in words) for w in words]


def _marked(token: str, split: str | None) -> str | None:
    """What stands for a known word in the pattern. Any other is part of the id."""
    if token == split:
        return "{split}"
    return token if MEANINGS.get(token.lower(), "train") not in SPLITS else None


def _pattern(tokens: list[str], marked: list[str | None]) -> str:
    parts: list[str] = []
    free: list[int] = []
    for is_free, run in groupby(zip(tokens, marked, strict=True), lambda pair: not pair[1]):
        text = "".join(mark or token for token, mark in run)
        edges = _EDGES.fullmatch(text)
        if is_free and edges and edges[2]:
            free.append(len(parts) + 1)
            parts += edges.groups()
        else:
            parts.append(text)
    if free:
        parts[free[-1]] = "{id}"
    if len(free) > 1:
        parts[free[0]] = "{folder}"
    return "".join(parts)


def _kind(meanings: list[str]) -> str:
    if "other" in meanings:
        return "other"
    if "label" in meanings or "ids" in meanings:
        painted = "color" in meanings or meanings[-1] == "image"
        return "ids" if "ids" in meanings else "painted" if painted else "label"
    bands = [meaning for meaning in meanings if meaning in ("image", "nir", "color")]
    return bands[-1] if bands else "plain"  # the innermost, as in rgb_nir/001_rgb.png
