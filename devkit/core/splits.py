"""Splits: which frames are for training, validation and test."""

from collections.abc import Mapping
from functools import partial
from itertools import combinations
from os import PathLike
from pathlib import Path

import msgspec
import numpy as np

from devkit.arrays import Bools
from devkit.core.catalog import SCENE_KEY
from devkit.core.source import Source
from devkit.errors import MAX_SPLIT_BYTES, DataError, RequestError, corrected, reading, unknown
from devkit.formats.text import parse_toml
from devkit.storage.folder import file_at, names_a_file

EVERY_FRAME = "all"


class _Rule(msgspec.Struct, forbid_unknown_fields=True):
    scenes: list[str] = []
    from_frame: dict[str, int] = {}
    keys: list[str] = []
    rest: bool = False
    cameras: list[str] = []
    except_scenes: list[str] = []


def scheme_and_name(split: str) -> tuple[str | None, str]:
    """Divide `name`, `scheme/name` or `file.toml/name` into its scheme and its name."""
    if not isinstance(split, str | PathLike):
        raise RequestError(f"split takes one name, such as 'train', not {split!r}.")
    text = str(split).replace("\\", "/")
    scheme, _, name = (f"{text}/" if text.lower().endswith(".toml") else text).rpartition("/")
    return scheme or None, name


def beside(split: str, name: str) -> str:
    """Name another split of the same scheme, such as `xmuda/val` for `xmuda/train`."""
    scheme, _ = scheme_and_name(split)
    return f"{scheme}/{name}" if scheme else name


def members(source: Source, split: str) -> Bools:
    """Return the mask of a split over the catalog, or raise `RequestError` if it is empty."""
    scheme, name = scheme_and_name(split)
    mask = _selectable(source, scheme).get(name)
    if mask is None or not mask.any():
        own = [scheme] if scheme and scheme not in source.conventions.split_schemes else []
        raise RequestError(unknown("frame in the split", str(split), available(source, *own)))
    return mask


def _selectable(source: Source, scheme: str | None) -> dict[str, Bools]:
    """Return the splits of `partition`, and `all` unless the scheme's file defines that name."""
    every_frame = {EVERY_FRAME: np.ones(len(source.catalog), bool)}
    masks = partition(source, scheme)
    return every_frame | masks if scheme else masks | every_frame


def available(source: Source, *schemes: str) -> dict[str, Bools]:
    """Return the mask of each split that has frames, by the name that `members` takes."""
    return {
        f"{scheme}/{name}" if scheme else name: mask
        for scheme in (*schemes, *(source.conventions.split_schemes or [None]))
        for name, mask in partition(source, scheme).items()
        if mask.any()
    }


def partition(source: Source, scheme: str | None = None) -> dict[str, Bools]:
    """Return the mask of each split of a scheme, or of the data's default splits."""
    groups = source.catalog.groups
    if not (scheme := scheme or next(iter(source.conventions.split_schemes), None)):
        own = [group.split or EVERY_FRAME for group in groups]
        return {
            name: _spread(source, [split == name for split in own]) for name in dict.fromkeys(own)
        }
    path = _scheme_file(scheme, source.conventions.split_schemes)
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


def _scheme_file(scheme: str, built_in: Mapping[str, Path]) -> Path:
    if scheme in built_in:
        return built_in[scheme]
    if names_a_file(path := Path(scheme).expanduser()):
        return path
    raise RequestError(unknown("split scheme", scheme, [*built_in, "the path of a TOML file"]))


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
        corrected, "scene", choices=dict.fromkeys([*source.conventions.scenes, *present])
    )
    cameras = source.conventions.cameras or [g.camera for g in catalog.groups if g.camera]
    camera = partial(corrected, "camera", choices=cameras)

    def key(text: str) -> str:
        if present and (match := SCENE_KEY.fullmatch(text)):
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
