"""A layout for a folder that has no `dataset.toml`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from posixpath import commonpath, dirname

from msgspec.structs import replace

from devkit.errors import DataError
from devkit.storage import Store
from devkit.visnir.layout import ROLES, Layout
from devkit.visnir.pairing import listing, pair
from devkit.visnir.patterns import composed
from devkit.visnir.words import MEANINGS, SPLITS, Reading, read_path

_MOST_PATTERNS = 24
_LABEL_KINDS = ("ids", "label", "painted", "color")
_GOOSE = re.compile(r"(.*/)?images/([^/]+/){1,2}[^/]+_windshield_vis\.png")
_TAS500 = re.compile(r"(.*/)?(?:train|val)_labels(_ids)?/\d{19}\.png")
_NAME_START = re.compile(r"(?<![^/])[^/{}]*(?=\{id\})")
_NAME_END = re.compile(r"(?<=\{id\})[^/{]*(?=\.\w+$)")
_EXAMPLE = Layout(image="{split}/{id}_vis.png", nir="{split}/{id}_nir.png")


def discover(store: Store, paths: Sequence[str]) -> list[Layout]:
    """One layout for each kind of label that the folder has, ids before colours."""
    paths = [*map(composed, paths)]
    if goose := _goose(paths):
        return [goose]
    top = _common_folder(paths)
    readings = [read_path(path, top, split_anywhere=True) for path in paths]
    if sum(bool(reading.split) for reading in readings) < 0.9 * len(paths):  # as in train_station/
        readings = [read_path(path, top, split_anywhere=False) for path in paths]
    layouts = _layouts(readings)
    if any(_pairs_up(layout, paths) for layout in layouts):
        is_tas500 = any(map(_TAS500.fullmatch, paths)) and not layouts[0].nir
        return [replace(layout, taxonomy="tas500") if is_tas500 else layout for layout in layouts]
    named = [
        p for p, r in zip(paths, readings, strict=True) if r.kind in ("nir", *_LABEL_KINDS[:3])
    ]
    if len(named) > max(1, len(paths) / 5) or (named and len(paths) == 2):  # not by chance
        advice = (layouts[0] if layouts else _EXAMPLE).as_advice()
        raise DataError(
            store,
            f"has files that are named like NIR or labels but pair with no image: "
            f"{listing(named)}. Files of one frame must share their {{id}}. {advice}",
        )
    return [_plain(paths, top)]


def _common_folder(paths: Sequence[str]) -> str:
    folder = commonpath([*map(dirname, paths)])
    return f"{folder}/" if folder and "{" not in folder else ""


def _goose(paths: Sequence[str]) -> Layout | None:
    found = [match for match in map(_GOOSE.fullmatch, paths) if match]
    if not found:
        return None
    tops = sorted({match[1] or "" for match in found})  # each split's archive has its own

    def under(*patterns: str) -> list[str]:
        return [top + pattern for top in tops for pattern in patterns]

    return Layout(
        taxonomy="goose",
        image=under("images/{split}/{id}_windshield_vis.png"),
        nir=under("images/{split}/{id}_windshield_nir.png"),
        label=under("labels/{split}/{id}_labelids.png"),
        exclude=under("labels/{split}/{id}_color.png", "labels/{split}/{id}_instanceids.png"),
        nir_stretch=True,
    )


def _layouts(readings: Sequence[Reading]) -> list[Layout]:
    counts = Counter((r.kind, r.pattern) for r in readings if "{id}" in r.pattern)
    by_kind: dict[str, list[str]] = defaultdict(list)
    for (kind, pattern), _ in counts.most_common(_MOST_PATTERNS):
        if not re.search(r"[{}]", re.sub(r"\{(id|split|folder)\}", "", pattern)):
            by_kind[kind].append(pattern)
    # "color" names the picture itself only where nothing else does.
    files = Counter(reading.kind for reading in readings)
    kinds = [kind for kind in ("image", "plain", "color") if kind in by_kind]
    pictures = next((k for k in kinds if 2 * files[k] > max(files[o] for o in kinds)), None)
    if pictures is None:
        return []
    image, nir = by_kind.pop(pictures), by_kind.pop("nir", [])
    splits = _split_names({reading.split for reading in readings})
    layouts = []
    for kind in [kind for kind in _LABEL_KINDS if kind in by_kind] or [""]:
        unused = [p for other in (*_LABEL_KINDS, "other") if other != kind for p in by_kind[other]]
        layout = Layout(image=image, nir=nir, label=by_kind[kind], exclude=unused, splits=splits)
        layouts.append(_with_whole_ids(layout))
    return layouts


def _with_whole_ids(layout: Layout) -> Layout:
    """A word that every file name has, as in `image_001`, is part of the id."""
    lists = {role: getattr(layout, role) for role in (*ROLES, "exclude")}
    for fixed in (_NAME_START, _NAME_END):
        found = {tuple(fixed.findall(p)[:1]) for patterns in lists.values() for p in patterns}
        if len(found) == 1 and not any("{folder}" in p for p in lists["image"]):
            lists = {role: [fixed.sub("", p) for p in patterns] for role, patterns in lists.items()}
    return replace(layout, **lists)


def _pairs_up(layout: Layout, paths: Sequence[str]) -> bool:
    return any(len(frame) > 1 for frame in pair(layout, paths).frames.values())


def _plain(paths: Sequence[str], top: str) -> Layout:
    """Every file is a picture, named by its path. Only a whole folder name is a split."""
    patterns, spellings = set(), set[str | None]()
    for path in paths:
        folders = path.split("/")[:-1]
        split = next((name for name in folders if MEANINGS.get(name.lower()) in SPLITS), None)
        above = folders[: folders.index(split)] if split else top.split("/")[:-1]
        patterns.add("/".join([*above, "{split}/{id}.*" if split else "{id}.*"]))
        spellings.add(split)
    if None in spellings:  # {split} would fit any folder
        return Layout(image=f"{top}{{id}}.*")
    return Layout(image=sorted(patterns), splits=_split_names(spellings))


def _split_names(spellings: set[str | None]) -> dict[str, str]:
    names = {text: MEANINGS[text.lower()] for text in sorted(filter(None, spellings))}
    return {text: name for text, name in names.items() if text != name}
