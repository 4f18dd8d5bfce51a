"""Opening of an image folder: it finds the frames and their labels, and accounts for every file."""

import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import filterfalse
from typing import NamedTuple

from msgspec.structs import replace

from devkit.core.taxonomy import Classes, as_taxonomy
from devkit.datasets.image_folder import bands, discovery, labels, polygons
from devkit.datasets.image_folder.classes import (
    CLASS_FILE,
    ClassTable,
    Legend,
    colors_only,
    read_class_file,
    renamed,
)
from devkit.datasets.image_folder.layout import (
    LAYOUT_FILE,
    NO_SPLIT,
    ROLES,
    Layout,
    LayoutError,
    composed,
    is_image,
    read_layout,
    read_taxonomy,
)
from devkit.datasets.image_folder.pairing import Key, Pairing, listing, pair, without_clashes
from devkit.datasets.image_folder.polygons import Annotations
from devkit.errors import DataError, Error, MissingError, RequestError, reading
from devkit.reporting import warn
from devkit.storage import File, Store
from devkit.storage.accounting import Unread, is_not_data

_AnyClasses = Classes | ClassTable
_DESCRIPTION_NAMES = LAYOUT_FILE, f"{LAYOUT_FILE}.txt"  # Notepad adds .txt, and Windows hides it
_JOB_MANIFEST = re.compile(rb'\{\s*"format": "([a-z0-9-]+)",\s*"settings"')
_MAX_CORRECTIONS = 8


class FolderContents(NamedTuple):
    """The frames that were found in an image folder, and all that is needed to read them."""

    layout: Layout
    pairing: Pairing
    label_reader: labels.Labels | None
    notes: tuple[str, ...]
    unread: tuple[Unread, ...]
    description: File | None


def find_contents(store: Store, files: list[str], classes: Classes | None) -> FolderContents:
    """Find the frames that a folder's `dataset.toml` describes, or that its paths suggest.

    Args:
        store: The folder, tar or bucket.
        files: The paths in the store, in ascending order.
        classes: The classes to use instead of those that the folder names.

    Returns:
        The frames, the reader of their labels, and the files that are not read.

    Raises:
        LayoutError: The folder can be read in several ways, or a setting is missing that only its
            owner knows. The message has a `dataset.toml` with which the folder opens.
    """
    description = _find_description(store, files)
    settings = read_layout(description) if description else Layout()
    try:
        return _Opening(store, files, description, settings, classes).run()
    except LayoutError as error:
        causes, suggestion = [error.cause], error.suggestion
        has_classes = suggestion.classes or suggestion.taxonomy
        if classes is not None and suggestion.label and not has_classes:
            suggestion = suggestion.with_classes(classes)
        # Try the suggestion, so that one message covers all the settings that are missing.
        with suppress(Error):
            for _ in range(_MAX_CORRECTIONS):
                try:
                    _Opening(store, files, description, suggestion, None, is_trial=True).run()
                    break
                except LayoutError as further:
                    causes.append(f"Also, {further.file}: {further.cause}")
                    suggestion = further.suggestion
        raise LayoutError(error.file, ". ".join(causes[:3]), suggestion) from None


def _find_description(store: Store, files: Sequence[str]) -> File | None:
    """Find the `dataset.toml`. It may lie in a subfolder, as in an archive with one top folder."""
    found = [path for path in files if path.rpartition("/")[2].lower() in _DESCRIPTION_NAMES]
    at_top = [path for path in found if "/" not in path]
    found = [LAYOUT_FILE] if LAYOUT_FILE in found else at_top or found
    if len(found) > 1:
        raise DataError(store, f"holds several data sets: {listing(found)}. Open only one of them")
    return File(store, found[0]) if found else None


@dataclass
class _Opening:
    """One attempt to open a folder. Each step removes the files that it reads from `files`."""

    store: Store
    files: list[str]
    description: File | None
    stated: Layout
    """The layout as the `dataset.toml` gives it. `layout` adds what the steps discover."""
    classes: Classes | None
    is_trial: bool = False
    """Whether this attempt only tries a suggestion, and so gives no warnings."""

    def __post_init__(self) -> None:
        self.layout, self.where = self.stated, self.description or self.store
        self.has_patterns = any(map(self.stated.patterns, ROLES))
        self.unread: list[Unread] = []
        self.notes: list[str] = []
        self.other_lists: list[str] = []  # split lists that a known layout excludes, as a fallback

    def run(self) -> FolderContents:
        """Find the layout, the frames, their splits and their labels, and report other files."""
        if not self.has_patterns:
            self._leave_out_exports()
        if not any(map(is_image, self.files)):
            raise MissingError(
                f"{self.store} holds nothing to read. Give a folder with any part of A2D2, a pack "
                "from `a2d2 convert --to hdf5`, or PNG, JPEG or TIFF images, with a "
                f"{LAYOUT_FILE} if needed. Unpack zip files first."
            )
        if not self.has_patterns:
            self.layout = self._discover_layout()
        pairing = self._pair_files()
        annotations = self._find_polygons(pairing)
        pairing = self._with_splits(pairing, annotations).in_key_order()
        layout = self.layout  # stamps hash the layout as it is before the classes are added
        reader = self._labels(pairing, annotations)
        band_notes, unread_bands = bands.inspect_bands(self.store, self.layout, pairing)
        self._report_the_rest()
        found = self.layout.lines(*ROLES, "exclude")
        if not self.has_patterns:
            heading = f"found by the paths (a {LAYOUT_FILE} overrides this):"
            found = [heading, *(f"  {line}" for line in found)]
        notes = (*found, *pairing.notes(), *band_notes, *self.notes)
        unread = *self.unread, *unread_bands
        return FolderContents(layout, pairing, reader, notes, unread, self.description)

    def _leave_out_exports(self) -> None:
        """Leave out the images that an a2d2 job wrote. Only a Cityscapes export is a data set."""
        for path in [path for path in self.files if path.rpartition("/")[2] == "manifest.json"]:
            with reading(file := File(self.store, path)), self.store.open(path) as stream:
                job = _JOB_MANIFEST.match(stream.read(200))
            if not job or job[1] == b"cityscapes":
                continue
            top, what = path.removesuffix(file.name), f"the output of a2d2's {job[1].decode()} job"
            inside = [other for other in self.files if other.startswith(top)]
            self.files = [other for other in self.files if not other.startswith(top)]
            remedy = "Open its source, or a pack's own folder."
            if not any(map(is_image, self.files)):
                raise DataError(f"{self.store}/{top}", f"is {what}. {remedy[:-1]}")
            self._report(inside, f"in {what}", remedy)

    def _discover_layout(self) -> Layout:
        """Discover the patterns. Labels in TAS500's colours get its classes, if none are named."""
        kept = pair(self.layout, self.files).unmatched if self.layout.exclude else self.files
        paths = list(map(composed, kept))
        found = discovery.discover(self.store, paths if any(map(is_image, paths)) else self.files)
        layouts = [self.layout.completed(layout) for layout in found]
        if self.classes is None and not (layouts[0].taxonomy or layouts[0].classes):
            for layout in (layout for layout in layouts if layout.label):
                if labels.has_tas500_colors(self.store, pair(layout, self.files).paths("label")):
                    return replace(layout, taxonomy="tas500")
        if len(layouts) == 1:
            return layouts[0]
        return max(layouts, key=lambda layout: len(pair(layout, self.files).paths("label")))

    def _pair_files(self) -> Pairing:
        """Pair the files into frames, and raise an error if files clash or a pattern fits none."""
        layout, pairing = self.layout, pair(self.layout, self.files)
        for role, one, other in pairing.clashes:
            cause = f"{one} and {other} would be the {role} of one frame"
            raise LayoutError(self.where, cause, without_clashes(layout, self.files)[0])
        if not layout.image:
            cause = 'needs a pattern for the images, as in image = "{split}/{id}.png"'
            raise DataError(self.where, cause)
        for role in ROLES if self.has_patterns else ["image"]:
            if layout.patterns(role) and not pairing.paths(role):
                raise DataError(self.where, _explain_no_match(role, layout, pairing, self.files))
        self.files = pairing.unmatched
        remedy = f"Add the images, or list these under exclude in {LAYOUT_FILE}."
        self._report(pairing.orphans, "with NIR or a label but no image", remedy)
        if not self.has_patterns:
            self._report_guessed_exclusions(pairing)
            self._leave_out_stray_folders(pairing)
        return pairing

    def _report_guessed_exclusions(self, pairing: Pairing) -> None:
        """Mark the files that discovery excluded as unread, unless they only repeat a label."""
        stated = set(self.stated.files("exclude", list(pairing.excluded)))
        guessed = {path: key for path, key in pairing.excluded.items() if path not in stated}
        self.other_lists = list(filter(discovery.is_split_list, guessed))
        has_labels, is_repeat = bool(pairing.paths("label")), dict[tuple[str, str], bool]()
        for path, key in guessed.items():
            if not key[1]:  # a known layout's `*` gives no id
                self.files += [path] * (is_image(path) and not has_labels)
                continue
            kind, frame = discovery.kind_of(path), pairing.frames.get(key, {})
            if kind in ("nir", "other") or "label" not in frame:
                self.files += [path] * (kind not in frame)
                continue
            if (series := (kind, key[0])) not in is_repeat:
                is_repeat[series] = labels.have_same_borders(self.store, path, frame["label"])
            self.files += [path] * (not is_repeat[series])

    def _leave_out_stray_folders(self, pairing: Pairing) -> None:
        """Drop the folders that `{split}/{id}` fits, but that have no split's name and no pairs."""
        splits = {key[0] for key, frame in pairing.frames.items() if len(frame) > 1}
        fits_any = all("{split}/{id}." in pattern.text for pattern in self.layout.patterns("image"))
        for key in list(pairing.frames) if splits and fits_any else ():
            if key[0] not in splits and key[0] != NO_SPLIT and not discovery.split_name(key[0]):
                self.files.append(pairing.frames.pop(key)["image"])

    def _find_polygons(self, pairing: Pairing) -> Annotations:
        """Find the COCO or labelme files, and make them the labels of their frames."""
        has_masks = bool(pairing.paths("label"))
        if has_masks and not self.layout.polygons:
            return Annotations()
        if not (paths := self._candidates("polygons", lambda p: p.lower().endswith(".json"))):
            return Annotations()
        if has_masks:
            raise DataError(self.where, "has both label and polygons; keep one")
        found = polygons.find_annotations(self.store, self.layout, pairing, paths)
        for key, path in found.files.items():
            pairing.frames[key]["label"] = path
        self._mark_as_read(set(found.files.values()), found.notes)
        return found

    def _with_splits(self, pairing: Pairing, annotations: Annotations) -> Pairing:
        """Apply the split lists, or else the splits in the names of the COCO files."""
        has_splits = any(split != NO_SPLIT for split, _ in pairing.frames)
        is_settled = self.has_patterns and has_splits and self.layout.split_lists is None
        paths = self._candidates("split_lists", discovery.is_split_list)
        paths = paths or self.other_lists * (self.layout.split_lists is None)
        lists, notes = discovery.read_lists(self.store, paths, pairing) if paths else ({}, [])
        if is_settled:  # the patterns name the splits, so a list that says otherwise is not used
            lists = {
                p: keys
                for p, keys in lists.items()
                if {k[0] for k in keys} <= {discovery.split_in_name(p)}
            }
        self._mark_as_read({*lists, *filter(discovery.UNION_LIST.fullmatch, self.files)}, notes)
        if not (lists or has_splits):  # as instances_train.json does
            for key, path in annotations.files.items():
                is_coco = pairing.frames[key]["image"] in annotations.image_ids
                if is_coco and discovery.split_in_name(path):
                    lists.setdefault(path, set[Key]()).add(key)
        return discovery.with_listed_splits(self.store, self.layout, pairing, lists)

    def _labels(self, pairing: Pairing, annotations: Annotations) -> labels.Labels | None:
        """Make the reader of the labels, or return None if the folder has no labels or classes."""
        paths = pairing.paths("label")
        if not paths and (self.stated.taxonomy or not self.layout.taxonomy):
            self._require_no_classes()  # a known layout's test split has its classes, and no labels
            return None
        classes = self._named_classes()
        if annotations.files:
            return self._polygons(classes, annotations)
        if classes is None:
            cause = (
                f"has labels such as {paths[0]}, but nothing says what their values mean. Pass "
                "classes= (--classes) with the names in id order or a taxonomy such as tas500, or "
                "describe the folder"
            )
            suggestion = labels.with_values_named(self.store, paths, self.layout, None)
            raise LayoutError(self.store, cause, suggestion)
        # A mistake in the argument `classes` is not an error of the folder.
        with reading(self.where) if self.classes is None else nullcontext():
            return labels.Masks(paths, self.layout, Legend.of(classes, self.layout.ignore))

    def _require_no_classes(self) -> None:
        """Raise an error if a folder without labels names classes, since its labels were missed."""
        files = self._candidates("class_files", CLASS_FILE.fullmatch) * (not self.has_patterns)
        # A file called `labels` may also hold one tag for each image.
        files = [p for p in files if not posixpath.basename(p).lower().startswith("labels.")]
        if self.stated.classes or self.stated.taxonomy or files:
            cause = (
                "names classes, but no frame has a label that can be read. Add a pattern for the "
                'masks, as in label = "masks/{id}.png", or leave the classes out'
            )
            plain = replace(
                self.layout, classes=None, taxonomy=None, class_files=[] if files else None
            )
            raise LayoutError(File(self.store, files[0]) if files else self.where, cause, plain)

    def _polygons(self, classes: _AnyClasses | None, annotations: Annotations) -> labels.Labels:
        """Make the reader of polygon labels, with a class for the background."""
        drawn = annotations.names
        is_stated = self.classes or self.stated.classes or self.stated.taxonomy
        with reading(self.where):
            taxonomy = as_taxonomy(classes or polygons.with_background(drawn, drawn))
        # Only a user's own first class can stand for the background under another name.
        names = polygons.with_background(taxonomy.names, drawn if is_stated else taxonomy.names)
        if len(names) > len(taxonomy) and is_stated:
            cause = "has polygons, but no class for the pixels that none of them covers"
            raise LayoutError(self.where, cause, self.layout.with_classes(names))
        taxonomy = taxonomy if len(names) == len(taxonomy) else as_taxonomy(names)
        return polygons.Polygons(taxonomy, annotations)

    def _named_classes(self) -> _AnyClasses | None:
        """Return the classes from the argument, `dataset.toml`, class files or a known layout."""
        layout, paths = self.layout, self._candidates("class_files", CLASS_FILE.fullmatch)
        self._mark_as_read(set(paths))
        stated: _AnyClasses | None = self.stated.taxonomy or self.stated.classes
        if self.description and isinstance(stated, str) and stated.lower().endswith(".toml"):
            stated = read_taxonomy(self.description, stated)
        given = stated if self.classes is None else self.classes
        in_files = self._read_class_files(paths, is_needed=not (given or layout.taxonomy))
        classes = given or layout.taxonomy or in_files or layout.classes
        # Names are in id order, but the folder may know which stored values they have.
        table = colors_only(in_files) if isinstance(in_files, dict) else {}
        table = layout.classes if isinstance(layout.classes, dict) else table
        if given and table and not isinstance(given, dict):
            classes = renamed(table, as_taxonomy(given).names) or given
        known = _stored_values(layout.classes)
        if not self.stated.classes and known and known != _stored_values(classes):
            # A known layout's `ignore` holds only together with its own classes.
            self.layout = replace(layout, ignore=self.stated.ignore)
        if classes and (classes is not stated or not self.stated.taxonomy):
            with suppress(RequestError):  # for suggestions; the legend reports a wrong class
                self.layout = self.layout.with_classes(classes)
        return classes

    def _read_class_files(
        self, paths: Sequence[str], is_needed: bool
    ) -> list[str] | ClassTable | None:
        """Read the class files, which must agree. An error counts only if they are needed."""
        try:
            contents = {path: read_class_file(File(self.store, path)) for path in paths}
            for path in (path for path in paths if contents[path] != contents[paths[0]]):
                cause = f"{paths[0]} and {path} list different classes"
                raise LayoutError(self.store, cause, replace(self.layout, class_files=paths[0]))
        except DataError:
            if is_needed:
                raise
            return None
        return contents[paths[0]] if paths else None

    def _candidates(self, key: str, is_likely: Callable[[str], object]) -> list[str]:
        """Return the files that the layout names under a key, or else those with a likely name."""
        if getattr(self.layout, key) is None:
            return list(filter(is_likely, self.files))
        found = self.layout.files(key, self.files)
        if self.layout.patterns(key) and not found:
            raise DataError(self.where, f"{self.layout.lines(key)[0]} fits no file")
        self.files = [path for path in self.files if path in found or not is_likely(path)]
        return found

    def _mark_as_read(self, paths: set[str], warnings: Sequence[str] = ()) -> None:
        """Remove paths from the files that are left, and give the warnings about them."""
        self.files = [path for path in self.files if path not in paths]
        self.notes += warnings
        for warning in () if self.is_trial else warnings:
            warn(warning)

    def _report(self, paths: Sequence[str], reason: str, remedy: str) -> None:
        self.unread += Unread.of(self.store, paths, reason, remedy)

    def _report_the_rest(self) -> None:
        """Report the files that no step has read, unless they are known to hold no data."""
        own = set()
        if self.description:
            beside = posixpath.dirname(path := self.description.path)
            own = {path, posixpath.normpath(posixpath.join(beside, self.stated.taxonomy or ""))}
        # Broken links have a report of their own.
        own |= {link.removeprefix(f"{self.store}/") for link in self.store.broken_links}
        rest = [path for path in self.files if path not in own and not is_not_data(path)]
        accept = f"list them under exclude in {LAYOUT_FILE}."
        images, others = [*filter(is_image, rest)], [*filterfalse(is_image, rest)]
        self._report(images, "that no pattern fits", f"Add a pattern for them, or {accept}")
        self._report(others, "of a kind that cannot be used", f"Convert them, or {accept}")


def _stored_values(classes: object) -> list[str]:
    return sorted(map(str, classes.values())) if isinstance(classes, dict) else []


def _explain_no_match(role: str, layout: Layout, pairing: Pairing, paths: Sequence[str]) -> str:
    """Explain why the patterns of a role give no frame a file."""
    line = layout.lines(role)[0]
    if orphans := layout.files(role, pairing.orphans):
        return (
            f"{line} fits {listing(orphans)}, but none has the {{split}} and {{id}} of an image: "
            f"{listing(pairing.paths('image'))}"
        )
    return f"{line} fits no file of its own. There are {listing(pairing.unmatched or paths)}"
