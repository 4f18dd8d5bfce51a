"""Labels that are stored as shapes: COCO's annotation files, and labelme's file for each image."""

import base64
import codecs
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from posixpath import basename, dirname
from typing import Annotated, Any

import msgspec
import numpy as np
from typing_extensions import override

from devkit.arrays import Bools, UInt8s
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.datasets.image_folder.discovery import split_in_name, split_name
from devkit.datasets.image_folder.labels import Labels
from devkit.datasets.image_folder.layout import Layout, LayoutError
from devkit.datasets.image_folder.pairing import FrameNames, Key, Pairing
from devkit.errors import (
    MAX_PIXELS,
    MAX_SIDE,
    DataError,
    UnknownClassError,
    reading,
    require_within,
)
from devkit.formats import images
from devkit.storage import File, Store

_BACKGROUND = "background"
_IGNORED = "__ignore__"
_MAX_OTHER_FILES = 20  # in one folder; more JSON files without shapes are metadata of the images
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as labelme draws them
_Side = Annotated[int, msgspec.Meta(gt=0, le=MAX_SIDE)]
_Coordinate = Annotated[float, msgspec.Meta(ge=-10 * MAX_SIDE, le=10 * MAX_SIDE)]


class _LabelmeShape(msgspec.Struct):
    label: str
    points: Annotated[list[tuple[_Coordinate, _Coordinate]], msgspec.Meta(min_length=1)]
    shape_type: str | None = None
    mask: str | None = None


class _CocoImage(msgspec.Struct):
    id: int | str
    file_name: str
    width: _Side
    height: _Side


class _CocoCategory(msgspec.Struct):
    id: int
    name: str
    supercategory: str | None = None


class _CocoAnnotation(msgspec.Struct):
    image_id: int | str
    category_id: int | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")

    @property
    def has_mask(self) -> bool:
        return len(self.segmentation) > len("null")


class _AnnotationFile(msgspec.Struct):
    """The fields of a COCO file and of a labelme file. Only the latter has `shapes`."""

    shapes: list[_LabelmeShape] | None = None
    width: _Side | None = msgspec.field(name="imageWidth", default=None)
    height: _Side | None = msgspec.field(name="imageHeight", default=None)
    images: list[_CocoImage] = []
    categories: list[_CocoCategory] = []
    annotations: list[_CocoAnnotation] = []

    def names(self) -> list[str]:
        """List the class names, without the unused parent category that Roboflow adds."""
        used = {annotation.category_id for annotation in self.annotations}
        parents = {category.supercategory for category in self.categories}
        categories = sorted(self.categories, key=lambda category: category.id)
        kept = [
            c.name
            for c in categories
            if c.id in used or c.name not in parents or c.supercategory == c.name
        ]
        return kept + [shape.label for shape in self.shapes or () if shape.label != _IGNORED]


class _CocoEntry(msgspec.Struct):
    """The shapes of one image of a COCO file."""

    image: _CocoImage
    shapes: list[tuple[str, _CocoAnnotation]]


class Annotations(msgspec.Struct):
    """An index of the COCO and labelme files of a folder."""

    files: dict[Key, str] = {}
    """The file that labels each frame."""
    image_ids: dict[str, int | str] = {}
    """The id that each image has in its COCO file, by the path of the image."""
    names: list[str] = []
    """The class names: COCO's in id order, and then labelme's in alphabetical order."""
    notes: list[str] = []
    """Warnings about annotated images that the folder lacks."""


def find_annotations(
    store: Store, layout: Layout, pairing: Pairing, paths: Sequence[str]
) -> Annotations:
    """Match the COCO and labelme files among some JSON files to the frames.

    Returns:
        The annotation file of each frame that has one, and the class names.

    Raises:
        LayoutError: Two files label the same frame.
        DataError: Two entries of a COCO file fit the same image, or a named file is invalid.
    """
    found, frames, others = Annotations(), FrameNames(pairing), Counter[str]()
    listed, drawn = dict[str, None](), set[str]()
    for path in paths:
        folder = dirname(path)
        if others[folder] > _MAX_OTHER_FILES:
            continue
        document, entries = _AnnotationFile(), dict[Key | None, int | str | None]()
        try:
            document = _read(File(store, path))
        except DataError:
            if b'"shapes"' in File(store, path).read():  # its frame then fails when it is read
                document = _AnnotationFile(shapes=[])
            elif layout.polygons is not None:
                raise
        if document.shapes is not None:
            stem = path.rpartition(".")[0]
            splits = filter(None, map(split_name, folder.split("/")))
            entries = {frames.find(stem) or frames.find(basename(stem), *splits): None}
            drawn.update(document.names())
        elif any(annotation.has_mask for annotation in document.annotations):
            near = folder, split_in_name(path) or "", *re.split(r"[_.]", basename(path))
            keys = [frames.find(image.file_name, *near) for image in document.images]
            for key, count in Counter(filter(None, keys)).most_common(1):
                if count > 1:
                    cause = f"has {count} entries that fit {pairing.frames[key]['image']}"
                    raise DataError(File(store, path), f"{cause}. Keep the folders that it names")
            entries = {key: image.id for key, image in zip(keys, document.images, strict=True)}
            listed |= dict.fromkeys(document.names())
            if absent := len(document.images) - len(entries.keys() - {None}):
                found.notes.append(
                    f"{store}/{path} labels {absent:,} images that are absent or ambiguous."
                )
        others[folder] += not entries
        for key, image_id in ((key, image_id) for key, image_id in entries.items() if key):
            image = pairing.frames[key]["image"]
            if (first := found.files.setdefault(key, path)) != path:
                excluded = [*(pattern.text for pattern in layout.patterns("exclude")), path]
                suggestion = msgspec.structs.replace(layout, exclude=excluded)
                raise LayoutError(store, f"{first} and {path} both label {image}", suggestion)
            if image_id is not None:
                found.image_ids[image] = image_id
    found.names = [*listed, *sorted(drawn.difference(listed))]
    return found


def with_background(names: Sequence[str], drawn: Iterable[str]) -> list[str]:
    """Return the class names with `background` in front, unless one of them has that purpose."""
    return list(names) if _background_id(names, drawn) is not None else [_BACKGROUND, *names]


class Polygons(Labels):
    """The reader that rasterises COCO or labelme shapes. Pixels outside them are background."""

    def __init__(self, taxonomy: Taxonomy, annotations: Annotations) -> None:
        self.taxonomy, self._image_ids = taxonomy, annotations.image_ids
        self._background = _background_id(taxonomy.names, annotations.names)
        self._ids = {name.casefold(): id_ for id_, name in enumerate(taxonomy.names)}
        self._ids |= {name: id_ for id_, name in enumerate(taxonomy.names)} | {_IGNORED: IGNORE}
        self._coco: dict[str, dict[int | str, _CocoEntry]] = {}

    def __repr__(self) -> str:
        return repr(self.taxonomy)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_coco": {}}

    @override
    def read(self, file: File, image: str) -> tuple[UInt8s, int]:
        with reading(file, "annotations"):
            if image in self._image_ids:
                entry = self._entries(file)[self._image_ids[image]]
                size, masks = (entry.image.width, entry.image.height), _coco_masks(entry)
            else:
                document = _read(file)
                size = document.width or 0, document.height or 0
                size = size if all(size) else images.read_size(File(file.store, image))
                masks = ((s.label, _labelme_mask(s, size)) for s in document.shapes or ())
            require_within(file, math.prod(size), MAX_PIXELS, "pixels")  # no mask is decoded yet
            label = np.full(size[::-1], self._background, np.uint8)
            for name, mask in masks:
                if (id_ := self._ids.get(name, self._ids.get(name.strip().casefold()))) is None:
                    raise UnknownClassError(
                        file, f"has a shape of {name!r}, which is none of the classes"
                    )
                label[mask] = id_
        return label, images.UPRIGHT

    def _entries(self, file: File) -> dict[int | str, _CocoEntry]:
        """Return the images of a COCO file by id. The file is parsed once in each process."""
        if file.path not in self._coco:
            document, shapes = _read(file), defaultdict(list)
            names: dict[int | None, str] = {
                category.id: category.name for category in document.categories
            }
            for annotation in document.annotations:
                name = names.get(annotation.category_id, f"category {annotation.category_id}")
                shapes[annotation.image_id].append((name, annotation))
            self._coco[file.path] = {i.id: _CocoEntry(i, shapes[i.id]) for i in document.images}
        return self._coco[file.path]


def _read(file: File) -> _AnnotationFile:
    with reading(file, "COCO or labelme annotations"):
        content = file.read().removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(content, type=_AnnotationFile, strict=False)


def _background_id(names: Sequence[str], drawn: Iterable[str]) -> int | None:
    """Return the id of the class called background, or else of a first one that no shape has."""
    plain = [name.strip("_ ").casefold() for name in names]
    if _BACKGROUND in plain:
        return plain.index(_BACKGROUND)
    return 0 if names and names[0].casefold() not in map(str.casefold, drawn) else None


def _coco_masks(entry: _CocoEntry) -> Iterator[tuple[str, Bools]]:
    """Yield the masks of an image, largest first, so that small objects are painted on top."""
    from pycocotools import mask as rle

    height, width, encoded = entry.image.height, entry.image.width, []
    for name, annotation in entry.shapes:
        if not annotation.has_mask:
            raise ValueError(f"a {name} of {entry.image.file_name} has a box, but no mask")
        shape = msgspec.json.decode(
            annotation.segmentation, type=list[list[_Coordinate]] | dict[str, Any]
        )
        if isinstance(shape, dict):
            if shape["size"] != [height, width]:
                raise ValueError(
                    f"a mask of {entry.image.file_name} has another size than the image"
                )
            is_compressed = isinstance(shape["counts"], str)
            encoded.append(
                (name, shape if is_compressed else rle.frPyObjects(shape, height, width))
            )
        elif outlines := [points for points in shape if len(points) >= 6]:  # fewer have no area
            encoded.append((name, rle.merge(rle.frPyObjects(outlines, height, width))))
    encoded.sort(key=lambda pair: -int(rle.area(pair[1])))
    yield from ((name, rle.decode(runs).view(bool)) for name, runs in encoded)


def _labelme_mask(shape: _LabelmeShape, size: images.Size) -> Bools:
    """Rasterise one labelme shape as an (H, W) mask, in the same way as labelme."""
    from PIL import Image, ImageDraw

    canvas, points, kind = Image.new("1", size), shape.points, shape.shape_type or "polygon"
    draw, (x, y) = ImageDraw.Draw(canvas), points[0]
    if kind in ("polygon", "oriented_rectangle", "rotation") or (
        kind == "rectangle" and len(points) == 4
    ):
        draw.polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        draw.rectangle([*np.min(points, axis=0), *np.max(points, axis=0)], fill=1, outline=1)
    elif kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
        draw.ellipse([x - radius, y - radius, x + radius, y + radius], fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        draw.line(points, fill=1, width=_LINE_WIDTH)
    elif kind == "mask" and shape.mask:
        patch = images.decode(base64.b64decode(shape.mask), f"the mask of a {shape.label}")
        canvas.paste(Image.fromarray(np.atleast_3d(patch).any(axis=2)), (int(x), int(y)))
    else:
        raise ValueError(f"a {shape.label} has the unknown shape_type {kind!r}")
    return np.array(canvas)
