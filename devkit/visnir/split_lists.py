"""Text files such as `train.txt`, which name the frames of a split."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from posixpath import dirname

from msgspec import structs

from devkit.errors import DataError, reading
from devkit.limits import MAX_SPLIT_BYTES
from devkit.storage import File, Store
from devkit.text import decode_text
from devkit.visnir.discovery import split_name
from devkit.visnir.layout import Layout, LayoutError
from devkit.visnir.pairing import Frame, FrameNames, Key, Pairing
from devkit.visnir.patterns import NO_SPLIT, UNLISTED

UNION_LIST = re.compile(r"(.*/)?(train_?val|default|all)\.txt", re.IGNORECASE)
"""A list that only repeats the others, or names every frame."""


def split_in_name(path: str) -> str | None:
    """Return the split that a file is named after, as `val.txt` or `instances_val.json` is."""
    splits = {split_name(word) for word in re.findall("[A-Za-z]+", path.rpartition("/")[2])} - {
        None
    }
    return splits.pop() if len(splits) == 1 else None


def is_split_list(path: str) -> bool:
    name = r"([a-z]+|[a-z]+[-_](list|files|ids|names|split|set|images))\.(txt|lst)"
    return bool(re.fullmatch(name, path.rpartition("/")[2].lower()) and split_in_name(path))


def read_lists(
    store: Store, paths: Sequence[str], pairing: Pairing
) -> tuple[dict[str, set[Key]], list[str]]:
    """Read split lists. A line has a frame's id or path, and may go on with its label's.

    Returns:
        The frames of each list that names any, and a note for each that names absent ones too.
    """
    names, lists, notes = FrameNames(pairing), {}, []
    for path in paths:
        with reading(file := File(store, path), "a split list"):
            lines = [line.strip() for line in decode_text(file.read(MAX_SPLIT_BYTES)).splitlines()]
        near = dirname(path), split_in_name(path) or ""
        found = {line: _frame(line, names, near) for line in lines if line and line[0] != "#"}
        if any(found.values()) or not found:
            lists[path] = set(filter(None, found.values()))
            if absent := [line for line, key in found.items() if key is None]:
                count = f"{len(absent):,} absent or ambiguous frames"
                notes.append(f"{file} names {count}, such as {absent[0]!r}.")
    return lists, notes


def with_listed_splits(
    store: Store, layout: Layout, pairing: Pairing, lists: Mapping[str, set[Key]]
) -> Pairing:
    """Move the frames into the splits of their lists.

    Raises:
        LayoutError: Two lists, or a list that was not asked for and a path, disagree on a frame.
    """
    listed: dict[Key, tuple[str, str]] = {}
    for path, keys in lists.items():
        split = split_in_name(path) or path.rpartition("/")[2].partition(".")[0]
        for key in sorted(keys):
            by_path = key[0] if key[0] != NO_SPLIT and layout.split_lists is None else split
            other, where = listed.setdefault(
                key, (by_path, path if by_path == split else "its path")
            )
            if other != split:
                image = pairing.frames[key]["image"]
                cause = f"puts {image} in {split}, but {where} puts it in {other}"
                rest = [one for one in lists if one != path and is_split_list(one)]
                choice = "Name the lists to use in split_lists"
                raise LayoutError(
                    File(store, path),
                    f"{cause}. {choice}",
                    structs.replace(layout, split_lists=rest),
                )
    if not listed:
        return pairing
    # A lone val.txt is a common way to hold frames out of training.
    rest_split = UNLISTED if "train" in map(split_in_name, lists) else "train"
    frames: dict[Key, Frame] = {}
    for key, frame in pairing.frames.items():
        split = listed[key][0] if key in listed else rest_split if key[0] == NO_SPLIT else key[0]
        if frames.setdefault((split, key[1]), frame) is not frame:
            raise DataError(store, f"has two frames called {key[1]} that its lists put in {split}")
    return replace(pairing, frames=frames)


def _frame(line: str, names: FrameNames, near: Sequence[str]) -> Key | None:
    """The whole line is tried first, since a name may have spaces."""
    tried = line, re.split("[,;\t]", line)[0], line.split()[0]
    return next(filter(None, (names.find(name.strip('" '), *near) for name in tried)), None)
