"""Which frames are for training, validation and test."""

import re
from functools import partial
from itertools import combinations
from os import PathLike
from pathlib import Path

import msgspec
import numpy as np

from devkit.a2d2.index import CAMERAS
from devkit.a2d2.scenes import DRIVES, LABELLED_SCENES
from devkit.arrays import Bools
from devkit.errors import DataError, RequestError, corrected, reading, unknown
from devkit.limits import MAX_SPLIT_BYTES
from devkit.source import Source
from devkit.storage.folder import file_at, names_a_file
from devkit.text import parse_toml

_BUILT_IN = Path(__file__).parent / "data" / "splits"
DEFAULT_SCHEME = "authors"
EVERY_FRAME = "all"
_A2D2_KEY = re.compile(r"([^/]+)/([^/]+)/([0-9]+)")


class _Rule(msgspec.Struct, forbid_unknown_fields=True):
    scenes: list[str] = []
    from_frame: dict[str, int] = {}
    keys: list[str] = []
    rest: bool = False
    cameras: list[str] = []
    except_scenes: list[str] = []


def built_in_schemes() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def scheme_and_name(split: str) -> tuple[str | None, str]:
    """The parts of `name`, `scheme/name` or `file.toml/name`."""
    if not isinstance(split, str | PathLike):
        raise RequestError(f"split takes one name, such as 'train', not {split!r}.")
    text = str(split).replace("\\", "/")
    scheme, _, name = (f"{text}/" if text.lower().endswith(".toml") else text).rpartition("/")
    return scheme or None, name


def beside(split: str, name: str) -> str:
    """Another split of the same scheme."""
    scheme, _ = scheme_and_name(split)
    return f"{scheme}/{name}" if scheme else name


def members(source: Source, split: str) -> Bools:
    """Return the rows of a split, which must have some."""
    scheme, name = scheme_and_name(split)
    mask = selectable(source, scheme).get(name)
    if mask is None or not mask.any():
        own = [scheme] if scheme and scheme not in built_in_schemes() else []
        raise unknown("frame in the split", str(split), available(source, *own))
    return mask


def selectable(source: Source, scheme: str | None) -> dict[str, Bools]:
    """Return the splits of `partition`, and `all` unless the scheme's file defines that name."""
    every_frame = {EVERY_FRAME: np.ones(len(source.catalog), bool)}
    masks = partition(source, scheme)
    return every_frame | masks if scheme else masks | every_frame


def available(source: Source, *schemes: str) -> dict[str, Bools]:
    """The rows of every split that has any, by the names that `members` takes."""
    has_scenes = any(group.scene for group in source.catalog.groups)
    return {
        f"{scheme}/{name}" if scheme else name: mask
        for scheme in (*schemes, *(built_in_schemes() if has_scenes else [None]))
        for name, mask in partition(source, scheme).items()
        if mask.any()
    }


def partition(source: Source, scheme: str | None = None) -> dict[str, Bools]:
    """The rows of each split. Image folders have splits of their own."""
    groups = source.catalog.groups
    if scheme is None and not any(group.scene for group in groups):
        names = dict.fromkeys(str(group.split) for group in groups)
        return {name: _spread(source, [g.split == name for g in groups]) for name in names}
    path = _scheme_file(scheme or DEFAULT_SCHEME)
    rules = _read_rules(path, source)
    named = {name: _named(source, rule) for name, rule in rules.items()}
    drives = _spread(source, [bool(g.scene and source.is_drive(g.scene)) for g in groups])
    rest = ~np.any([drives, *named.values()], axis=0)
    masks = {
        n: (named[n] | (rest & rule.rest)) & _allowed(source, rule) for n, rule in rules.items()
    }
    for one, other in combinations(masks, 2):
        for row in np.flatnonzero(masks[one] & masks[other]):
            raise DataError(path, f"puts {source.catalog.key(int(row))} in {one} and in {other}")
    return masks


def _scheme_file(scheme: str) -> Path:
    if scheme in built_in_schemes():
        return _BUILT_IN / f"{scheme}.toml"
    if names_a_file(path := Path(scheme).expanduser()):
        return path
    raise unknown("split scheme", scheme, [*built_in_schemes(), "the path of a TOML file"])


def _read_rules(path: Path, source: Source) -> dict[str, _Rule]:
    with reading(path, "a split scheme"):
        rules = parse_toml(file_at(path).read(MAX_SPLIT_BYTES), dict[str, _Rule])
        if not rules:
            raise DataError(path, "defines no split")
        return {name: _with_known_names(rule, source) for name, rule in rules.items()}


def _with_known_names(rule: _Rule, source: Source) -> _Rule:
    """Check each name, since a mistyped one would leave its frames to the `rest`."""
    catalog = source.catalog
    present = [group.scene for group in catalog.groups if group.scene]
    # A scheme may name published scenes that a partial download lacks.
    scene = partial(
        corrected, "scene", choices=dict.fromkeys([*LABELLED_SCENES, *DRIVES, *present])
    )
    camera = partial(corrected, "camera", choices=CAMERAS)

    def key(text: str) -> str:
        if present and (match := _A2D2_KEY.fullmatch(text)):
            return f"{scene(match[1])}/{camera(match[2])}/{match[3]}"
        if present or catalog.find(text) is None:
            raise ValueError(f"it names {text!r}, but keys look like {catalog.key(0)!r}")
        return text

    return _Rule(
        scenes=list(map(scene, rule.scenes)),
        from_frame={scene(name): first for name, first in rule.from_frame.items()},
        keys=list(map(key, rule.keys)),
        rest=rule.rest,
        cameras=list(map(camera, rule.cameras)),
        except_scenes=list(map(scene, rule.except_scenes)),
    )


def _named(source: Source, rule: _Rule) -> Bools:
    catalog = source.catalog
    mask = _spread(source, [group.scene in rule.scenes for group in catalog.groups])
    for scene, first in rule.from_frame.items():
        rows = np.flatnonzero(_spread(source, [group.scene == scene for group in catalog.groups]))
        mask[rows] |= catalog.ids[rows].astype(np.int64) >= first
    mask[[row for row in map(catalog.find, rule.keys) if row is not None]] = True
    return mask


def _allowed(source: Source, rule: _Rule) -> Bools:
    flags = [
        group.scene not in rule.except_scenes and (not rule.cameras or group.camera in rule.cameras)
        for group in source.catalog.groups
    ]
    return _spread(source, flags)


def _spread(source: Source, flag_of_group: list[bool]) -> Bools:
    return np.repeat(flag_of_group, np.diff(source.catalog.starts))
