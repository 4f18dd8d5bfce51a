"""Discovery of a folder's layout and splits, where a `dataset.toml` does not state them.

The known layouts in `layouts/` are tried first, and then the words in the paths. If neither finds
labels, the content shows which files are masks, and each mask is paired with the image whose name
it shares. Splits come from the paths, or from split lists such as `train.txt`.
"""

import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher, get_close_matches
from itertools import groupby
from pathlib import Path
from posixpath import commonpath, dirname

from msgspec import structs

from devkit.datasets.image_folder.labels import are_masks
from devkit.datasets.image_folder.layout import (
    NO_SPLIT,
    ROLES,
    SPLITS,
    UNLISTED,
    Layout,
    LayoutError,
    is_image,
    read_layout,
)
from devkit.datasets.image_folder.pairing import (
    Frame,
    FrameNames,
    Key,
    Pairing,
    pair,
    spread,
    without_clashes,
)
from devkit.errors import MAX_SPLIT_BYTES, DataError, reading
from devkit.formats.text import decode_text
from devkit.storage import File, Store
from devkit.storage.folder import file_at

_DATA = Path(__file__).parent
_VOCABULARY = tomllib.loads((_DATA / "path-words.toml").read_text("utf-8"))
_WORDS = {word: meaning for meaning, words in _VOCABULARY.items() for word in words}
_LABEL_KINDS = ("ids", "label", "painted", "color")  # in order of preference
_MAX_PATTERNS, _MAX_SERIES, _MAX_SIMILAR = 24, 10, 200
_TOKEN = re.compile(r"(?i:tas[-_ ]?nir)|[^\W\d_]+|\d+|[\W_]")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_AFTER_SPLIT = re.compile("(train|val|test)(.+)", re.IGNORECASE)
_AROUND_ID = re.compile(r"(?<![^/])[^/{}]*(?=\{id\})"), re.compile(r"(?<=\{id\})[^/{]*(?=\.\w+$)")
_ZEROS = str.maketrans("123456789", "0" * 9)

UNION_LIST = re.compile(r"(.*/)?(train_?val|default|all)\.txt", re.IGNORECASE)
"""The path of a split list that only repeats the other lists, or that names every frame."""


def discover(store: Store, files: Sequence[str]) -> list[Layout]:
    """Find the layout of a folder from the paths of its files.

    Returns:
        One layout, or one for each form in which the labels are saved, such as ids and colours.

    Raises:
        LayoutError: Some files look like labels or NIR, but no layout pairs them with images.
    """
    images, examples = list(filter(is_image, files)), _examples(files)
    image_examples = {path: count for path, count in examples.items() if is_image(path)}
    layouts = _known_layouts(store, files, examples) or _from_words(images, image_examples)
    if not any(one.taxonomy or (one.label and _tells_images_apart(one, images)) for one in layouts):
        masks = _mask_series(store, images)
        if masks or not layouts:
            layouts = _from_names(images, masks) or layouts or [_plain_layout(store, images, masks)]
    spellings = {token for path in image_examples for token in _tokens(path)}
    splits = {text: _WORDS[text.lower()] for text in sorted(spellings) if split_name(text)}
    splits = {spelling: name for spelling, name in splits.items() if spelling != name}
    return [structs.replace(layout, splits=splits) for layout in layouts]


def split_name(word: str) -> str | None:
    """Return `train`, `val` or `test` for any spelling of these, and None for other words."""
    return meaning if (meaning := _WORDS.get(word.lower())) in SPLITS else None


def kind_of(path: str) -> str:
    """Classify a path by its words, as `image`, `nir`, `other`, `plain` or a kind of label."""
    words = map(str.lower, _tokens(path.rpartition(".")[0]))
    meanings = [_WORDS[word] for word in words if word in _WORDS]
    if "other" in meanings or "ids" in meanings:
        return "other" if "other" in meanings else "ids"
    if "label" in meanings:
        return "painted" if "color" in meanings or meanings[-1] == "image" else "label"
    bands = [meaning for meaning in meanings if meaning in ("image", "nir", "color")]
    return bands[-1] if bands else "plain"  # the innermost, as in rgb_nir/001_rgb.png


def _known_layouts(store: Store, files: Sequence[str], examples: Collection[str]) -> list[Layout]:
    """Return the known layout that fits the files, as a list of one layout or none."""
    found = {}
    for path in sorted((_DATA / "layouts").glob("*.toml")):
        layout = read_layout(file_at(path))
        signs = layout.patterns("signature")
        if not (tops := {sign.top_of(p) for sign in signs for p in examples} - {None}):
            continue
        layout, pairing = _place_known_layout(layout, sorted(map(str, tops)), files)
        if not layout.nir and _has_nir(files, pairing):
            continue
        if pairing.is_paired or (pairing.frames and not pairing.orphans):
            found[path.stem] = layout
    if len(found) > 1:
        raise DataError(store, f"fits the layouts {' and '.join(found)}. Open only one of them")
    return list(found.values())


def _place_known_layout(
    layout: Layout, tops: list[str], files: Sequence[str]
) -> tuple[Layout, Pairing]:
    """Place a known layout below the folders `tops`, and find the folders that name splits."""
    has_splits = "{split}" in layout.patterns("image")[0].text
    placed = layout.under(*(tops if has_splits else dict.fromkeys(map(_mark_splits, tops))))
    pairing = pair(placed, files)
    if any(role == "image" for role, _, _ in pairing.clashes) and len(tops) > 1:
        placed = layout.under(f"{_common_folder(tops)}{{folder}}/")
    elif not has_splits and all(split_name(id_.split("/")[0]) for _, id_ in pairing.frames):
        moved = {
            k: [p.text.replace("{id}", "{split}/{id}") for p in placed.patterns(k)] for k in ROLES
        }
        placed = structs.replace(placed, **moved)
    return without_clashes(placed, files, roles=("nir", "label"))


def _has_nir(files: Sequence[str], pairing: Pairing) -> bool:
    """Return whether the words in the paths find NIR files that a known layout would miss."""
    images = [path for path in files if is_image(path) and path not in pairing.excluded]
    examples = _examples(images)
    is_named = any(kind_of(path) == "nir" for path in examples)
    return is_named and any(pair(one, images).paths("nir") for one in _from_words(images, examples))


def _from_words(paths: Sequence[str], examples: Mapping[str, int]) -> list[Layout]:
    """Derive layouts from the words in the image paths. Return none if no files pair up."""
    top = _common_folder(examples)
    has_split = sum(n for path, n in examples.items() if any(map(split_name, _tokens(path))))
    split_anywhere = has_split >= 0.9 * len(paths)  # not as in train_station/
    counts, files = Counter[tuple[str, str]](), Counter[str]()
    for path, count in examples.items():
        files[kind := kind_of(path.removeprefix(top))] += count
        counts[kind, _pattern_of(path, top, split_anywhere)] += count
    patterns: dict[str, list[str]] = defaultdict(list)
    for (kind, pattern), _ in counts.most_common(_MAX_PATTERNS):
        if "{id}" in pattern and not re.search(
            "[{}]", re.sub(r"\{(id|split|folder)}", "", pattern)
        ):
            patterns[kind].append(pattern)
    # "color" means the image itself only if no other word does.
    kinds = [kind for kind in ("image", "plain", "color") if kind in patterns]
    if not (kinds := [k for k in kinds if 2 * files[k] > max(files[other] for other in kinds)]):
        return []
    image, nir, layouts = patterns.pop(kinds[0]), patterns.pop("nir", []), []
    for kind in [kind for kind in _LABEL_KINDS if kind in patterns] or [""]:
        unused = [p for other in (*_LABEL_KINDS, "other") if other != kind for p in patterns[other]]
        layout = Layout(image=image, nir=nir, label=patterns[kind], exclude=unused)
        layouts.append(_with_whole_ids(layout))
    # The examples usually contain a pair already, which saves matching every path.
    pairings = (pair(layout, some) for some in (list(examples), paths) for layout in layouts)
    return layouts if any(pairing.is_paired for pairing in pairings) else []


def _pattern_of(path: str, top: str, split_anywhere: bool) -> str:
    """Turn a path into a pattern. Its last unknown text is the id, and its first the folder."""
    stem, _, ending = path.rpartition(".")
    above, below = _tokens(top), _tokens(stem.removeprefix(top))
    folders = (re.findall(r"[^\W_]+", folder) for folder in stem.split("/")[:-1])
    known = [
        word for names in folders if {*map(str.lower, names)} <= _WORDS.keys() for word in names
    ]
    split = next(filter(split_name, (*below, *above[::-1]) if split_anywhere else known), None)

    def is_free(token: str) -> bool:
        return token != split and _WORDS.get(token.lower(), "train") in SPLITS

    runs = [
        (free, "".join("{split}" if t == split else t for t in run))
        for free, run in groupby(below, is_free)
    ]
    parts = [text for _, text in runs]
    free = [place for place, (flag, text) in enumerate(runs) if flag and re.search(r"[^\W_]", text)]
    for place, field in zip(free[-1:] + free[:-1][:1], ("{id}", "{folder}"), strict=False):
        parts[place] = re.sub(r"(?s)[^\W_](.*[^\W_])?", field, parts[place])
    return "".join([*("{split}" if t == split else t for t in above), *parts, f".{ending.lower()}"])


def _with_whole_ids(layout: Layout) -> Layout:
    """Move text that all file names have, such as `image_` in `image_001`, into the id."""
    lists = {role: getattr(layout, role) for role in (*ROLES, "exclude")}
    for fixed in _AROUND_ID:
        found = {tuple(fixed.findall(p)[:1]) for patterns in lists.values() for p in patterns}
        if len(found) == 1 and not any("{folder}" in p for p in lists["image"]):
            lists = {role: [fixed.sub("", p) for p in patterns] for role, patterns in lists.items()}
    return structs.replace(layout, **lists)


def _tells_images_apart(layout: Layout, paths: Sequence[str]) -> bool:
    """Return whether each image gets its own id, which patterns for single scenes may not give."""
    return len(layout.image) == 1 or all(c[0] != "image" for c in pair(layout, paths).clashes)


def _mask_series(store: Store, paths: Sequence[str]) -> list[list[str]]:
    """Group the files by folder, last word and extension, and return the groups that are masks."""
    last_words = [
        re.sub(r".*?([\W_][^\W\d_]+)?\.\w+$", r"\1", path.rpartition("/")[2]) for path in paths
    ]
    counts, series = Counter(last_words), defaultdict(list)
    for path, word in zip(paths, last_words, strict=True):
        is_common = counts[word] > max(1, len(paths) / 100)
        series[dirname(path), word * is_common, path.rpartition(".")[2].lower()].append(path)
    by_size = sorted(series.values(), key=len, reverse=True) if len(series) > 1 else []
    probed = [*by_size[:_MAX_SERIES], *spread(by_size[_MAX_SERIES:], _MAX_SERIES)]
    top = _common_folder(paths)
    unnamed = (s for s in probed if kind_of(s[0].removeprefix(top)) not in ("nir", "other"))
    return [files for files in unnamed if are_masks(store, files)]


def _from_names(paths: Sequence[str], masks: list[list[str]]) -> list[Layout]:
    """Derive a layout from a few masks and NIR files, and the images whose names they share."""
    top, in_masks = _common_folder(paths), set().union(*masks)
    kinds = {path: kind_of(path.removeprefix(top)) for path in paths}
    rest = [path for path in paths if path not in in_masks and kinds[path] not in ("nir", "other")]
    images = [path for path in rest if kinds[path] in ("image", "plain", "color")] or rest
    by_word = defaultdict(list)
    for path in images:
        for word in _name_words(path):
            by_word[word].append(path)
    ids_first = sorted(masks, key=lambda files: kinds[files[0]] in ("painted", "color"))
    partners = [("label", path) for files in ids_first for path in spread(files, 3)]
    partners += [("nir", path) for path in spread([p for p in paths if kinds[p] == "nir"])]
    patterns: dict[str, dict[str, None]] = {role: {} for role in ROLES}
    for role, path in partners:
        if similar := min(filter(None, map(by_word.get, _name_words(path))), key=len, default=None):
            if len(similar) <= _MAX_SIMILAR:
                similar = get_close_matches(path, similar, 1, 0)
            image, other = _shared_as_fields(similar[0], path, top)
            patterns["image"][image], patterns[role][other] = None, None
    if not 0 < sum(map(len, patterns.values())) <= _MAX_SERIES:  # more mean unrelated names
        return []
    layout = Layout(image=[*patterns["image"]], nir=[*patterns["nir"]], label=[*patterns["label"]])
    pairing = pair(layout, paths)
    paired = len(pairing.paths("label")) + len(pairing.paths("nir"))
    return [layout] if paired > len(pairing.orphans) else []


def _shared_as_fields(one: str, other: str, top: str) -> list[str]:
    """Turn two paths into patterns, with `{id}` and `{folder}` for the parts that they share."""
    folders = [path.removeprefix(top).split("/")[:-1] for path in (one, other)]
    names = [_tokens(path.rpartition("/")[2].rpartition(".")[0]) for path in (one, other)]
    start, _, length = SequenceMatcher(a=names[0], b=names[1]).find_longest_match()
    id_ = "".join(names[0][start : start + length]).strip("_-. ")
    shared = [name for name in folders[0] if name in folders[1] and _mark_splits(name) == name]
    patterns = []
    for path, parts, name in zip((one, other), folders, names, strict=True):
        parts = ["{folder}" if [part] == shared[-1:] else _mark_splits(part) for part in parts]
        stem, ending = "".join(name).replace(id_, "{id}", 1), path.rpartition(".")[2].lower()
        patterns.append("/".join([*_mark_splits(top).split("/")[:-1], *parts, f"{stem}.{ending}"]))
    return patterns


def _plain_layout(store: Store, paths: Sequence[str], masks: list[list[str]]) -> Layout:
    """Make a layout of images only, or raise an error if some files look like labels or NIR."""
    top, starts = _common_folder(paths), set[str | None]()
    for folders in {tuple(path.split("/")[:-1]) for path in paths}:
        places = [place for place, name in enumerate(folders) if split_name(name)]
        starts.add("/".join([*folders[: places[0]], "{split}/"]) if places else None)
    starts = {top} if None in starts else starts
    layout = Layout(image=sorted(f"{start}{{id}}.*" for start in starts))
    kinds = {path: kind_of(path.removeprefix(top)) for path in paths}
    named = [path for path in paths if kinds[path] in ("nir", "other", *_LABEL_KINDS[:3])]
    if len(named) == len(paths) or (len(named) <= max(1, len(paths) / 5) and len(paths) != 2):
        named = []  # a word may occur by chance
    named += [path for files in masks if len(files) > 1 for path in files]
    if not 0 < len(set(named)) < len(paths):
        return layout
    image_folders = {dirname(path) for path in set(paths).difference(named)}
    excluded = {
        _pattern_of(path, top, False) if dirname(path) in image_folders else f"{dirname(path)}/"
        for path in _examples(named)
    }
    layout = structs.replace(layout, exclude=sorted(excluded)[:_MAX_PATTERNS])
    for path in (path for path in named if kinds[path] != "other"):
        cause = (
            f"has files that look like NIR or labels but fit no image, such as {path}. "
            'Give them a pattern with the {id} of their image, as in label = "masks/{id}.png"'
        )
        raise LayoutError(store, cause, layout)
    return layout


def _examples(paths: Sequence[str]) -> dict[str, int]:
    """Group the paths that differ only in the digits of their names, and count each group."""
    alike = defaultdict(list)
    for path in paths:
        folder, _, name = path.rpartition("/")
        alike[folder, name.translate(_ZEROS)].append(path)
    return {group[0]: len(group) for group in alike.values()}


def _common_folder(paths: Collection[str]) -> str:
    """Return the deepest folder that holds all paths, with a final slash, or an empty text."""
    folder = commonpath(list({*map(dirname, paths)}))
    return f"{folder}/" if folder and "{" not in folder else ""


def _name_words(path: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", path.rpartition("/")[2].rpartition(".")[0]))


def _mark_splits(text: str) -> str:
    """Replace each name of a split in a text with `{split}`."""
    return "".join("{split}" if split_name(token) else token for token in _tokens(text))


def _tokens(text: str) -> list[str]:
    """Split text into words, numbers and separators. `nirImages` and `valmasks` are two words."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        parts = [token] if token.lower() in _WORDS else _CAMEL_CASE_BOUNDARY.split(token)
        if all(part.lower() in _WORDS for part in parts) or split_name(parts[0]):
            tokens += parts
        elif (joined := _AFTER_SPLIT.fullmatch(token)) and joined[2].lower() in _WORDS:
            tokens += joined.groups()
        else:
            tokens.append(token)
    return tokens


def split_in_name(path: str) -> str | None:
    """Return the split that a file is named after, as `val.txt` or `instances_val.json` is."""
    splits = set(map(split_name, re.findall("[A-Za-z]+", path.rpartition("/")[2]))) - {None}
    return splits.pop() if len(splits) == 1 else None


def is_split_list(path: str) -> bool:
    """Return whether a file has the name of a split list, such as `train.txt` or `val_list.txt`."""
    name = r"([a-z]+|[a-z]+[-_](list|files|ids|names|split|set|images))\.(txt|lst)"
    return bool(re.fullmatch(name, path.rpartition("/")[2].lower()) and split_in_name(path))


def read_lists(
    store: Store, paths: Sequence[str], pairing: Pairing
) -> tuple[dict[str, set[Key]], list[str]]:
    """Read split lists. Each line has a frame's id or path, which its label's path may follow.

    Returns:
        The frames of each list by its path, and a warning for each list that also names absent
        frames. A list that names only absent frames is left out.
    """
    names, lists, notes = FrameNames(pairing), {}, []
    for path in paths:
        with reading(file := File(store, path), "a split list"):
            lines = [line.strip() for line in decode_text(file.read(MAX_SPLIT_BYTES)).splitlines()]
        near = dirname(path), split_in_name(path) or ""
        entries = (line for line in lines if line and line[0] != "#")
        found = {line: _listed_frame(line, names, near) for line in entries}
        if any(found.values()) or not found:
            lists[path] = set(filter(None, found.values()))
            if absent := [line for line, key in found.items() if key is None]:
                count = f"{len(absent):,} absent or ambiguous frames"
                notes.append(f"{file} names {count}, such as {absent[0]!r}.")
    return lists, notes


def with_listed_splits(
    store: Store, layout: Layout, pairing: Pairing, lists: Mapping[str, set[Key]]
) -> Pairing:
    """Assign the frames to the splits of the lists that name them.

    Returns:
        The pairing, with the new splits in its keys.

    Raises:
        LayoutError: Two lists disagree about a frame, or a discovered list contradicts a path.
        DataError: Two frames of one split would have the same id.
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
                cause += ". Name the lists to use in split_lists"
                suggestion = structs.replace(layout, split_lists=rest)
                raise LayoutError(File(store, path), cause, suggestion)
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


def _listed_frame(line: str, names: FrameNames, near: Sequence[str]) -> Key | None:
    """Find the frame in a line of a split list. The whole line is tried before its first field."""
    tried = line, re.split("[,;\t]", line)[0], line.split()[0]
    return next(filter(None, (names.find(name.strip('" '), *near) for name in tried)), None)
