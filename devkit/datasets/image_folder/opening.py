"""Open a folder of images, and account for each of its files."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse

from msgspec.structs import replace
from typing_extensions import override

from devkit.core.source import OpenRequest, Source
from devkit.core.taxonomy import Classes, as_taxonomy, built_in_taxonomies
from devkit.datasets.image_folder import bands
from devkit.datasets.image_folder import discovery as split_lists
from devkit.datasets.image_folder.classes import (
    CLASS_FILE,
    ClassTable,
    Legend,
    colors_only,
    read_class_file,
    renamed,
)
from devkit.datasets.image_folder.discovery import discover, kind_of, split_name
from devkit.datasets.image_folder.labels import Labels, Masks, has_tas500_colors, with_values_named
from devkit.datasets.image_folder.layout import (
    NAME,
    NO_SPLIT,
    ROLES,
    Layout,
    LayoutError,
    composed,
    is_image,
    read_layout,
    read_taxonomy,
)
from devkit.datasets.image_folder.pairing import (
    Key,
    Pairing,
    have_same_borders,
    listing,
    pair,
    without_clashes,
)
from devkit.datasets.image_folder.polygons import (
    Annotations,
    Polygons,
    find_annotations,
    with_background,
)
from devkit.datasets.image_folder.source import ImageFolder
from devkit.errors import DataError, Error, MissingError, RequestError, reading
from devkit.reporting import warn
from devkit.storage import File, Store
from devkit.storage.accounting import Account, Unread, is_no_data

_SPELLINGS = (NAME, f"{NAME}.txt")  # Notepad adds its own ending, and Windows hides it
_JOB_MANIFEST = re.compile(rb'\{\s*"format": "([a-z0-9-]+)",\s*"settings"')
_MOST_CORRECTIONS = 8


class ImageFolderOpener(ImageFolder):
    """The registry's entry for folders of images. It takes every store that is left."""

    @classmethod
    @override
    def open_all(
        cls, stores: Sequence[Store], request: OpenRequest
    ) -> Iterator[tuple[Source, list[Account]]]:
        for store in stores:
            if store.has(NAME) or not request.is_partial:
                account = request.account(store)
                source = open_image_folder(store, account.paths(), request.classes)
                source.unread = (*source.unread, *account.faults(store))
                yield source, [account]


def open_image_folder(store: Store, files: list[str], classes: Classes | None = None) -> Source:
    """Open the frames that a folder's `dataset.toml` describes, or that its paths suggest.

    Args:
        files: The paths in the folder, in ascending order.
        classes: These replace the classes that the folder names.

    Raises:
        LayoutError: The folder can be read in several ways, or lacks a fact that only its owner
            knows. The message has a `dataset.toml` with which the folder opens.
    """
    description = _description(store, files)
    settings = read_layout(description) if description else Layout()
    try:
        return _Opening(store, files, description, settings, classes).source()
    except LayoutError as error:
        causes, suggestion = [error.cause], error.suggestion
        if (
            classes is not None
            and suggestion.label
            and not (suggestion.classes or suggestion.taxonomy)
        ):
            suggestion = _with_classes(suggestion, classes)
        with suppress(Error):
            for _ in range(_MOST_CORRECTIONS):
                try:
                    _Opening(store, files, description, suggestion, None, is_trial=True).source()
                    break
                except LayoutError as further:
                    causes, suggestion = (
                        [*causes, f"Also, {further.file}: {further.cause}"],
                        further.suggestion,
                    )
        raise LayoutError(error.file, ". ".join(causes[:3]), suggestion) from None


def _with_classes(layout: Layout, classes: Classes | ClassTable) -> Layout:
    """Return the layout with these classes, in a form that a `dataset.toml` can hold."""
    if isinstance(classes, dict):
        return replace(layout, taxonomy=None, classes=classes)
    if (named := as_taxonomy(classes)).name in built_in_taxonomies():
        return replace(layout, taxonomy=named.name, classes=None)
    return replace(layout, taxonomy=None, classes=list(named.names))


def _description(store: Store, files: Sequence[str]) -> File | None:
    """It may lie further down, as in an archive with one folder at the top."""
    found = [path for path in files if path.rpartition("/")[2].lower() in _SPELLINGS]
    found = [NAME] if NAME in found else [path for path in found if "/" not in path] or found
    if len(found) > 1:
        raise DataError(store, f"holds several data sets: {listing(found)}. Open one's own folder")
    return File(store, found[0]) if found else None


@dataclass
class _Opening:
    """One attempt to open a folder. Each step takes the files that it reads out of `files`."""

    store: Store
    files: list[str]
    description: File | None
    layout: Layout
    classes: Classes | None
    is_trial: bool = False
    """Whether this only tries a suggestion, so that nothing is logged."""
    unread: list[Unread] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    other_lists: list[str] = field(default_factory=list)
    """Split lists that a known layout excludes. They serve if there are no better ones."""

    def source(self) -> Source:
        self.is_typed, self.stated = any(map(self.layout.patterns, ROLES)), self.layout
        self.where = self.description or self.store
        if not self.is_typed:
            self._leave_out_exports()
        if not any(map(is_image, self.files)):
            raise MissingError(
                f"{self.store} holds nothing to read. Give a folder with any part of A2D2, a pack "
                "from `a2d2 convert --to hdf5`, or PNG, JPEG or TIFF images, with a "
                f"{NAME} if need be. Unpack zip files first."
            )
        if not self.is_typed:
            self.layout = self._discovered()
        pairing = self._paired()
        annotations = self._annotations(pairing)
        pairing = self._with_splits(pairing, annotations).in_key_order()
        source = ImageFolder(self.store, self.layout, pairing, self._labels(pairing, annotations))
        notes, unread_bands = bands.inspect_bands(self.store, self.layout, pairing)
        self._report_the_rest()
        found = [] if self.is_typed else [f"found by the paths (a {NAME} overrides this):"]
        found += [f"  {line}" if found else line for line in self.layout.lines(*ROLES, "exclude")]
        source.notes = (*found, *pairing.notes(), *notes, *self.notes)
        source.unread = (*self.unread, *unread_bands)
        return source

    def _leave_out_exports(self) -> None:
        """The pictures that a job wrote are no data set, except in Cityscapes' layout."""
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

    def _discovered(self) -> Layout:
        """Ids need their classes named. TAS500's colours name themselves, and each is checked."""
        paths = [*map(composed, pair(self.layout, self.files).unmatched)]
        found = discover(self.store, paths if any(map(is_image, paths)) else self.files)
        layouts = [self.layout.completed(layout) for layout in found]
        if self.classes is None and not (layouts[0].taxonomy or layouts[0].classes):
            for layout in (layout for layout in layouts if layout.label):
                if has_tas500_colors(self.store, pair(layout, self.files).paths("label")):
                    return replace(layout, taxonomy="tas500")
        if len(layouts) == 1:
            return layouts[0]
        return max(layouts, key=lambda layout: len(pair(layout, self.files).paths("label")))

    def _paired(self) -> Pairing:
        layout, pairing = self.layout, pair(self.layout, self.files)
        for role, one, other in pairing.clashes:
            cause = f"{one} and {other} would be the {role} of one frame"
            raise LayoutError(self.where, cause, without_clashes(layout, self.files)[0])
        if not layout.image:
            raise DataError(
                self.where, 'needs a pattern for the images, as in image = "{split}/{id}.png"'
            )
        for role in ROLES if self.is_typed else ["image"]:
            if layout.patterns(role) and not pairing.paths(role):
                raise DataError(self.where, _why_none(role, layout, pairing, self.files))
        self.files = pairing.unmatched
        remedy = f"Add the images, or list these under exclude in {NAME}."
        self._report(pairing.orphans, "with NIR or a label but no image", remedy)
        if not self.is_typed:
            self._report_guessed_exclusions(pairing)
            self._leave_out_stray_folders(pairing)
        return pairing

    def _report_guessed_exclusions(self, pairing: Pairing) -> None:
        """A label in a second form is no loss. Depth maps, say, are data that cannot be read."""
        stated = set(self.stated.files("exclude", list(pairing.excluded)))
        guessed = {path: key for path, key in pairing.excluded.items() if path not in stated}
        self.other_lists = list(filter(split_lists.is_split_list, guessed))
        has_labels, is_repeat = bool(pairing.paths("label")), dict[tuple[str, str], bool]()
        for path, key in guessed.items():
            if not key[1]:  # a known layout's `*` gives no id
                self.files += [path] * (is_image(path) and not has_labels)
                continue
            kind, frame = kind_of(path), pairing.frames.get(key, {})
            if kind in ("nir", "other") or "label" not in frame:
                self.files += [path] * (kind not in frame)
                continue
            if (series := (kind, key[0])) not in is_repeat:
                is_repeat[series] = have_same_borders(
                    File(self.store, path), File(self.store, frame["label"])
                )
            self.files += [path] * (not is_repeat[series])

    def _leave_out_stray_folders(self, pairing: Pairing) -> None:
        """`{split}/{id}` fits any folder, but an oddly named one without labels is no split."""
        splits = {key[0] for key, frame in pairing.frames.items() if len(frame) > 1}
        fits_any = all("{split}/{id}." in pattern.text for pattern in self.layout.patterns("image"))
        for key in list(pairing.frames) if splits and fits_any else ():
            if key[0] not in splits and key[0] != NO_SPLIT and not split_name(key[0]):
                self.files.append(pairing.frames.pop(key)["image"])

    def _annotations(self, pairing: Pairing) -> Annotations:
        if pairing.paths("label") and not self.layout.polygons:
            return Annotations()
        paths = self._candidates("polygons", lambda path: path.lower().endswith(".json"))
        if not paths:
            return Annotations()
        if pairing.paths("label"):
            raise DataError(self.where, "has both label and polygons; keep one")
        found = find_annotations(self.store, self.layout, pairing, paths)
        for key, path in found.files.items():
            pairing.frames[key]["label"] = path
        self._take(set(found.files.values()), found.notes)
        return found

    def _with_splits(self, pairing: Pairing, annotations: Annotations) -> Pairing:
        has_splits = any(split != NO_SPLIT for split, _ in pairing.frames)
        is_settled = self.is_typed and has_splits and self.layout.split_lists is None
        paths = self._candidates("split_lists", split_lists.is_split_list)
        paths = paths or self.other_lists * (self.layout.split_lists is None)
        lists, notes = split_lists.read_lists(self.store, paths, pairing) if paths else ({}, [])
        if is_settled:  # the patterns name the splits, so a list that says otherwise is not used
            lists = {
                p: keys
                for p, keys in lists.items()
                if {k[0] for k in keys} <= {split_lists.split_in_name(p)}
            }
        self._take({*lists, *filter(split_lists.UNION_LIST.fullmatch, self.files)}, notes)
        if not (lists or has_splits):  # as instances_train.json does
            for key, path in annotations.files.items():
                is_coco = pairing.frames[key]["image"] in annotations.image_ids
                if is_coco and split_lists.split_in_name(path):
                    lists.setdefault(path, set[Key]()).add(key)
        return split_lists.with_listed_splits(self.store, self.layout, pairing, lists)

    def _labels(self, pairing: Pairing, annotations: Annotations) -> Labels | None:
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
            raise LayoutError(
                self.store, cause, with_values_named(self.store, paths, self.layout, None)
            )
        if self.classes is not None:
            return Masks(paths, self.layout, Legend.of(classes, self.layout.ignore))
        with reading(self.where):
            return Masks(paths, self.layout, Legend.of(classes, self.layout.ignore))

    def _require_no_classes(self) -> None:
        files = self._candidates("class_files", CLASS_FILE.fullmatch) * (not self.is_typed)
        # A file called `labels` may as well give each picture a tag.
        files = [
            path for path in files if not posixpath.basename(path).lower().startswith("labels.")
        ]
        if self.stated.classes or self.stated.taxonomy or files:
            cause = (
                "names classes, but no frame has a label that can be read. Add a pattern for the "
                'masks, as in label = "masks/{id}.png", or leave the classes out'
            )
            plain = replace(
                self.layout, classes=None, taxonomy=None, class_files=[] if files else None
            )
            raise LayoutError(File(self.store, files[0]) if files else self.where, cause, plain)

    def _polygons(self, classes: Classes | ClassTable | None, annotations: Annotations) -> Polygons:
        drawn, is_stated = (
            annotations.names,
            self.classes or self.stated.classes or self.stated.taxonomy,
        )
        with reading(self.where):
            taxonomy = as_taxonomy(classes or with_background(drawn, drawn))
        # Only a user's own first class can stand for the background under another name.
        names = with_background(taxonomy.names, drawn if is_stated else taxonomy.names)
        if len(names) > len(taxonomy) and is_stated:
            cause = "has polygons, but no class for the pixels that none of them covers"
            raise LayoutError(self.where, cause, _with_classes(self.layout, names))
        return Polygons(
            taxonomy if len(names) == len(taxonomy) else as_taxonomy(names), annotations
        )

    def _named_classes(self) -> Classes | ClassTable | None:
        """Return those of the argument, the dataset.toml, the class files or the known layout."""
        layout, paths = self.layout, self._candidates("class_files", CLASS_FILE.fullmatch)
        self._take(set(paths))
        stated: Classes | ClassTable | None = self.stated.taxonomy or self.stated.classes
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
        if not self.stated.classes and _stored_values(layout.classes) not in (
            [],
            _stored_values(classes),
        ):
            self.layout = replace(layout, ignore=self.stated.ignore)  # it went with those classes
        if classes and (classes is not stated or not self.stated.taxonomy):
            with suppress(RequestError):  # for suggestions; the legend reports a wrong class
                self.layout = _with_classes(self.layout, classes)
        return classes

    def _read_class_files(
        self, paths: Sequence[str], is_needed: bool
    ) -> list[str] | ClassTable | None:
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

    def _take(self, paths: set[str], warnings: Sequence[str] = ()) -> None:
        self.files = [path for path in self.files if path not in paths]
        self.notes += warnings
        for warning in () if self.is_trial else warnings:
            warn(warning)

    def _report(self, paths: Sequence[str], reason: str, remedy: str) -> None:
        self.unread += Unread.of(self.store, paths, reason, remedy)

    def _report_the_rest(self) -> None:
        own = set()
        if self.description:
            beside = posixpath.dirname(path := self.description.path)
            own = {path, posixpath.normpath(posixpath.join(beside, self.stated.taxonomy or ""))}
        # Broken links have a report of their own.
        own |= {link.removeprefix(f"{self.store}/") for link in self.store.broken_links}
        rest = [path for path in self.files if path not in own and not is_no_data(path)]
        accept = f"list them under exclude in {NAME}."
        pictures, others = [*filter(is_image, rest)], [*filterfalse(is_image, rest)]
        self._report(pictures, "that no pattern fits", f"Add a pattern for them, or {accept}")
        self._report(others, "of a kind that cannot be used", f"Convert them, or {accept}")


def _stored_values(classes: object) -> list[str]:
    return sorted(map(str, classes.values())) if isinstance(classes, dict) else []


def _why_none(role: str, layout: Layout, pairing: Pairing, paths: Sequence[str]) -> str:
    line = layout.lines(role)[0]
    if lone := layout.files(role, pairing.orphans):
        return (
            f"{line} fits {listing(lone)}, but none has the {{split}} and {{id}} of an image: "
            f"{listing(pairing.paths('image'))}"
        )
    return f"{line} fits no file of its own. There are {listing(pairing.unmatched or paths)}"
