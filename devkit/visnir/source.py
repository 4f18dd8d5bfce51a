"""Opening a folder of images."""

from collections.abc import Sequence

from msgspec.structs import replace

from devkit.errors import DataError, MissingError, reading
from devkit.source import Source
from devkit.storage import File, Store
from devkit.visnir import bands
from devkit.visnir.classes import Classes, Legend
from devkit.visnir.discovery import discover
from devkit.visnir.evidence import has_tas500_colors, unnamed_classes
from devkit.visnir.labels import Labels
from devkit.visnir.layout import NAME, ROLES, Layout, read_layout, read_taxonomy
from devkit.visnir.pairing import Pairing, listing, pair
from devkit.visnir.patterns import is_image
from devkit.visnir.reader import ImageFolder

_SPELLINGS = (NAME, f"{NAME}.txt")  # Notepad adds its own ending, and Windows hides it
_UNREAD_ENDINGS = (".bmp", ".gif", ".webp", ".pgm", ".ppm", ".exr", ".npy")


def open_image_folder(store: Store, classes: Classes | None = None) -> Source:
    """The frames that its `dataset.toml` describes, or else those that the paths suggest.

    `classes` replaces the classes that the folder names.
    """
    files = sorted(folder + name for folder, names in store.walk() for name in names)
    if not (paths := [*filter(is_image, files)]):
        raise MissingError(
            f"{store} holds nothing to read. Give a folder with any part of A2D2, a pack from "
            "`a2d2 convert --to hdf5`, or PNG, JPEG or TIFF images: TAS-NIR, TAS500, GOOSE or "
            f"your own, with a {NAME} if need be. Unpack zip files first."
        )
    file = _description(store, files)
    layout = read_layout(file) if file else Layout()
    if not (typed := any(map(layout.patterns, ROLES))):
        layout = _discovered(store, layout, paths, classes)
    pairing = pair(layout, paths)
    _require_frames(file or store, layout, pairing, paths, typed=typed)
    legend = _legend(file or store, layout, classes)
    if legend is None and (labels := pairing.paths("label")):
        raise unnamed_classes(store, labels, layout)
    source = ImageFolder(store, layout, pairing, legend and Labels(layout, legend))
    found = [] if typed else [f"found by the paths (a {NAME} overrides this):"]
    found += [f"  {line}" if found else line for line in layout.lines(*ROLES, "exclude")]
    if unread := [path for path in files if path.lower().endswith(_UNREAD_ENDINGS)]:
        found.append(f"left out, since they are no PNG, JPEG or TIFF: {listing(unread)}")
    notes, unread_bands = bands.inspect_bands(store, layout, pairing)
    source.notes, source.unread = (*found, *pairing.notes(), *notes), tuple(unread_bands)
    return source


def _description(store: Store, files: Sequence[str]) -> File | None:
    """It may lie further down, as in an archive with one folder at the top."""
    found = [path for path in files if path.rpartition("/")[2].lower() in _SPELLINGS]
    found = [NAME] if NAME in found else [path for path in found if "/" not in path] or found
    if len(found) > 1:
        raise DataError(store, f"holds several data sets: {listing(found)}. Open one's own folder")
    return File(store, found[0]) if found else None


def _discovered(
    store: Store, settings: Layout, paths: Sequence[str], classes: Classes | None
) -> Layout:
    """Ids need their classes named. TAS500's colours name themselves, and each is checked."""
    paths = pair(settings, paths).unmatched or paths  # those that are not excluded
    layouts = [settings.completed(found) for found in discover(store, paths)]
    if classes is None and not (layouts[0].taxonomy or layouts[0].classes):
        for layout in layouts:
            if has_tas500_colors(store, pair(layout, paths).paths("label")):
                return replace(layout, taxonomy="tas500")
    return max(layouts, key=lambda layout: len(pair(layout, paths).paths("label")))


def _require_frames(
    where: object, layout: Layout, pairing: Pairing, paths: Sequence[str], *, typed: bool
) -> None:
    for role, one, other in pairing.clashes:
        advice = "Make the patterns stricter" if typed else layout.as_advice()
        raise DataError(where, f"{one} and {other} would be the {role} of one frame. {advice}")
    if not layout.image:
        raise DataError(where, 'needs a pattern for the images, as in image = "{split}/{id}.png"')
    for role in ROLES if typed else ():
        if layout.patterns(role) and not pairing.paths(role):
            raise DataError(where, _why_none(role, layout, pairing, paths))


def _why_none(role: str, layout: Layout, pairing: Pairing, paths: Sequence[str]) -> str:
    patterns, line = layout.patterns(role), layout.lines(role)[0]
    if lone := [path for path in pairing.orphans if any(p.match(path) for p in patterns)]:
        return (
            f"{line} fits {listing(lone)}, but none has the {{split}} and {{id}} of an image: "
            f"{listing(pairing.paths('image'))}"
        )
    return f"{line} fits no file of its own. There are {listing(pairing.unmatched or paths)}"


def _legend(where: object, layout: Layout, classes: Classes | None) -> Legend | None:
    if classes is not None:
        return Legend.of(classes, layout.ignore)
    named: Classes | dict[str, int | str] | None = layout.taxonomy or layout.classes
    if isinstance(where, File) and layout.taxonomy and layout.taxonomy.lower().endswith(".toml"):
        named = read_taxonomy(where, layout.taxonomy)
    with reading(where):
        return Legend.of(named, layout.ignore) if named else None
