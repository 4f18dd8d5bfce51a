"""Opening a folder of images."""

from devkit.errors import reading
from devkit.source import Source
from devkit.storage import File, Store
from devkit.visnir.classes import Classes, Legend
from devkit.visnir.layout import NAME, read_layout
from devkit.visnir.pairing import pair
from devkit.visnir.patterns import is_image
from devkit.visnir.reader import ImageFolder


def open_image_folder(store: Store, classes: Classes | None = None) -> Source:
    paths = [folder + name for folder, names in store.walk() for name in names if is_image(name)]
    layout = read_layout(file := File(store, NAME))
    pairing = pair(layout, sorted(paths))
    named = classes or layout.classes or layout.taxonomy
    with reading(file):
        legend = Legend.of(named, layout.ignore) if named else None
    source = ImageFolder(store, layout, pairing, legend)
    source.notes = tuple(pairing.notes())
    return source
