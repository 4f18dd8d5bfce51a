"""Find the layout of a folder that has no patterns in a `dataset.toml`.

A known layout comes first. Otherwise the words in the paths tell the files apart, and a word that
is not in the vocabulary marks labels only if the files that have it look like masks.
"""

import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from posixpath import commonpath, dirname

from msgspec.structs import replace

from devkit.errors import DataError
from devkit.storage import Store
from devkit.storage.folder import file_at
from devkit.visnir.evidence import are_masks
from devkit.visnir.layout import ROLES, Layout, LayoutError, read_layout
from devkit.visnir.pairing import pair, without_clashes
from devkit.visnir.patterns import SPLITS, is_image

_DATA = Path(__file__).parents[1] / "data"
_VOCABULARY = tomllib.loads((_DATA / "path-words.toml").read_text("utf-8"))
WORDS = {word: meaning for meaning, words in _VOCABULARY.items() for word in words}
_LABEL_KINDS = ("ids", "label", "painted", "color")  # in order of preference
_MOST_PATTERNS, _MOST_NEW_WORDS = 24, 12
_TOKEN = re.compile(r"(?i:tas[-_ ]?nir)|[^\W\d_]+|\d+|[\W_]")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_AROUND_ID = re.compile(r"(?<![^/])[^/{}]*(?=\{id\})"), re.compile(r"(?<=\{id\})[^/{]*(?=\.\w+$)")
_ZEROS = str.maketrans("123456789", "0" * 9)

Words = Mapping[str, str]


def discover(store: Store, files: Sequence[str]) -> list[Layout]:
    """Return the layouts that fit: one, or one for each form in which the labels are saved.

    Raises:
        LayoutError: Some files look like labels or NIR, but no layout pairs them with images.
    """
    pictures = list(filter(is_image, files))
    layouts = _known(store, files) or _by_words(pictures, WORDS)
    if not any(layout.label for layout in layouts):
        words = {**WORDS, **_new_words(store, pictures)}
        layouts = (_by_words(pictures, words) if words != WORDS else []) or layouts
        layouts = layouts or [_plain(store, pictures, words)]
    spellings = {token for path in _examples(pictures) for token in _tokens(path)}
    splits = {text: WORDS[text.lower()] for text in sorted(spellings) if split_name(text)}
    return [replace(one, splits={a: b for a, b in splits.items() if a != b}) for one in layouts]


def split_name(word: str) -> str | None:
    """Return `train`, `val` or `test` for any spelling of one."""
    return meaning if (meaning := WORDS.get(word.lower())) in SPLITS else None


def kind_of(path: str, words: Words = WORDS) -> str:
    """Return what a path's words say: image, nir, other, plain or one of the kinds of label."""
    said = [words[word] for word in _words_in(path) if word in words]
    if "other" in said or "ids" in said:
        return "other" if "other" in said else "ids"
    if "label" in said:
        return "painted" if "color" in said or said[-1] == "image" else "label"
    bands = [meaning for meaning in said if meaning in ("image", "nir", "color")]
    return bands[-1] if bands else "plain"  # the innermost, as in rgb_nir/001_rgb.png


def _known(store: Store, files: Sequence[str]) -> list[Layout]:
    found, examples = {}, _examples(files)
    for path in sorted((_DATA / "layouts").glob("*.toml")):
        layout = read_layout(file_at(path))
        signs = layout.patterns("signature")
        if not (tops := {sign.top_of(p) for sign in signs for p in examples} - {None}):
            continue
        layout, pairing = without_clashes(layout.under(*sorted(map(str, tops))), files)
        has_other_nir = any(kind_of(p) == "nir" for p in _examples(pairing.unmatched))
        if (pairing.is_paired or (pairing.frames and not pairing.orphans)) and not has_other_nir:
            found[path.stem] = layout
    if len(found) > 1:
        raise DataError(store, f"fits the layouts {' and '.join(found)}. Open one's own folder")
    return list(found.values())


def _by_words(paths: Sequence[str], words: Words) -> list[Layout]:
    """Return the layouts by these words under which some files pair up."""
    examples, top = _examples(paths), _common_folder(paths)
    has_split = sum(n for path, n in examples.items() if any(map(split_name, _tokens(path))))
    split_anywhere = has_split >= 0.9 * len(paths)  # not as in train_station/
    counts, files = Counter[tuple[str, str]](), Counter[str]()
    for path, count in examples.items():
        files[kind := kind_of(path.removeprefix(top), words)] += count
        counts[kind, _pattern(path, top, words, split_anywhere)] += count
    patterns: dict[str, list[str]] = defaultdict(list)
    for (kind, pattern), _ in counts.most_common(_MOST_PATTERNS):
        if "{id}" in pattern and not re.search(
            "[{}]", re.sub(r"\{(id|split|folder)}", "", pattern)
        ):
            patterns[kind].append(pattern)
    # "color" names the picture itself only where nothing else does.
    kinds = [kind for kind in ("image", "plain", "color") if kind in patterns]
    if not (kinds := [k for k in kinds if 2 * files[k] > max(files[other] for other in kinds)]):
        return []
    image, nir, layouts = patterns.pop(kinds[0]), patterns.pop("nir", []), []
    for kind in [kind for kind in _LABEL_KINDS if kind in patterns] or [""]:
        unused = [p for other in (*_LABEL_KINDS, "other") if other != kind for p in patterns[other]]
        layouts.append(
            _with_whole_ids(Layout(image=image, nir=nir, label=patterns[kind], exclude=unused))
        )
    return layouts if any(pair(layout, paths).is_paired for layout in layouts) else []


def _new_words(store: Store, paths: Sequence[str]) -> Words:
    """Find the words that mark masks, and those that only the unmarked pictures all have."""
    top, having = _common_folder(paths), defaultdict[str, list[str]](list)
    plain = [path for path in _examples(paths) if kind_of(path.removeprefix(top)) == "plain"]
    for path in plain:
        for word in set(_words_in(path.removeprefix(top))):
            having[word].append(path)
    common = sorted(having, key=lambda word: (-len(having[word]), word))[:_MOST_NEW_WORDS]
    marks = [w for w in common if w not in WORDS and are_masks(store, having[w]) == {True}]
    pictures = set(plain).difference(*map(having.__getitem__, marks))
    others = {word for p in _examples(paths) if p not in pictures for word in _words_in(p)}
    shared = {word for word in common if pictures <= set(having[word])} - others - WORDS.keys()
    return dict.fromkeys(marks, "label") | dict.fromkeys(shared, "neutral") if others else {}


def _plain(store: Store, paths: Sequence[str], words: Words) -> Layout:
    """Take every file for a picture, unless some are named or look as if they were not."""
    top, starts = _common_folder(paths), set[str | None]()
    for folders in {tuple(path.split("/")[:-1]) for path in paths}:
        places = [place for place, name in enumerate(folders) if split_name(name)]
        starts.add("/".join([*folders[: places[0]], "{split}/"]) if places else None)
    layout = Layout(
        image=[f"{s}{{id}}.*" for s in sorted(map(str, {top} if None in starts else starts))]
    )
    examples, marked = _examples(paths), ("nir", "other", *_LABEL_KINDS[:3])
    named = [path for path in examples if kind_of(path.removeprefix(top), words) in marked]
    count = sum(examples[path] for path in named)
    is_chance = count == len(paths) or (count <= max(1, len(paths) / 5) and len(paths) != 2)
    hint = 'Give them a pattern with the {id} of their image, as in label = "masks/{id}.png"'
    if named and not is_chance:
        cause = f"has files that look like NIR or labels but fit no image, such as {named[0]}"
        excluded = sorted({_pattern(path, top, words, split_anywhere=False) for path in named})
        raise LayoutError(
            store, f"{cause}. {hint}", replace(layout, exclude=excluded[:_MOST_PATTERNS])
        )
    if len(are_masks(store, paths)) > 1:
        cause = "has photographs, and pictures that look like NIR or labels but are not named so"
        raise LayoutError(store, f"{cause}. {hint}", layout)
    return layout


def _pattern(path: str, top: str, words: Words, split_anywhere: bool) -> str:
    """Known words stay as they are. The last run of other text is the id, the first the folder."""
    stem, _, ending = path.rpartition(".")
    above, below = _tokens(top), _tokens(stem.removeprefix(top))
    folders = (re.findall(r"[^\W_]+", folder) for folder in stem.split("/")[:-1])
    known = [
        word for names in folders if {*map(str.lower, names)} <= words.keys() for word in names
    ]
    split = next(filter(split_name, (*below, *above[::-1]) if split_anywhere else known), None)

    def is_free(token: str) -> bool:
        return token != split and words.get(token.lower(), "train") in SPLITS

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
    """A word that every file name has, as in `image_001`, is part of the id."""
    lists = {role: getattr(layout, role) for role in (*ROLES, "exclude")}
    for fixed in _AROUND_ID:
        found = {tuple(fixed.findall(p)[:1]) for patterns in lists.values() for p in patterns}
        if len(found) == 1 and not any("{folder}" in p for p in lists["image"]):
            lists = {role: [fixed.sub("", p) for p in patterns] for role, patterns in lists.items()}
    return replace(layout, **lists)


def _examples(paths: Sequence[str]) -> dict[str, int]:
    """Return one path, with a count, for all that differ only in the digits of their names."""
    alike = defaultdict(list)
    for path in paths:
        folder, _, name = path.rpartition("/")
        alike[folder, name.translate(_ZEROS)].append(path)
    return {group[0]: len(group) for group in alike.values()}


def _common_folder(paths: Sequence[str]) -> str:
    folder = commonpath(list({*map(dirname, paths)}))
    return f"{folder}/" if folder and "{" not in folder else ""


def _words_in(path: str) -> Iterator[str]:
    """Yield a path's words in lower case, and last its ending with the dot."""
    stem, dot, ending = path.rpartition(".")
    yield from (token.lower() for token in _tokens(stem) if token.isalpha())
    yield dot + ending.lower()


def _tokens(text: str) -> list[str]:
    """`nirImages` is two words. It takes known words alone, so that random names stay whole."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        parts = [token] if token.lower() in WORDS else _HUMP.split(token)
        tokens += parts if all(part.lower() in WORDS for part in parts) else [token]
    return tokens
