"""A folder of predicted masks, from `a2d2 predict` or any other tool."""

from collections import Counter, defaultdict
from pathlib import Path

from devkit.arrays import UInt8s
from devkit.dataset import Dataset
from devkit.errors import DataError, MissingError, RequestError, UnknownClassError, reading
from devkit.limits import MAX_SETTINGS_BYTES
from devkit.sample import Sample
from devkit.storage.folder import file_at, names_a_file
from devkit.text import parse_json
from devkit.visnir.classes import Legend
from devkit.visnir.labels import read_label

MASKS_FOLDER, CLASSES_FILE = "masks", "classes.json"


class MaskFolder:
    """One mask for each frame of `dataset`. A frame without one would flatter the score."""

    def __init__(self, folder: str | Path, dataset: Dataset) -> None:
        self.root, self._taxonomy = Path(folder).expanduser().absolute(), dataset.taxonomy
        if not self.root.is_dir():
            raise RequestError(f"{self.root} is no folder.")
        masks = self.root / MASKS_FOLDER if (self.root / MASKS_FOLDER).is_dir() else self.root
        self._require_classes(masks / CLASSES_FILE)
        self._legend = Legend.of(self._taxonomy, ignore=[])
        self._files = _matched(masks, dataset)

    def labels(self, sample: Sample) -> UInt8s:
        file = self._files[sample.key]
        try:
            ids = read_label(file_at(file), self._legend)
        except UnknownClassError as error:
            raise DataError(file, f"{error.cause}. Is --taxonomy the tool's?") from None
        if ids.shape[::-1] != sample.size:
            sizes = ["x".join(map(str, size)) for size in (ids.shape[::-1], sample.size)]
            raise DataError(
                file, f"is {sizes[0]}, but the label is {sizes[1]}. Resize one (--size)"
            )
        return ids

    def _require_classes(self, file: Path) -> None:
        if not names_a_file(file):
            return
        with reading(file, "a list of class names"):
            names = parse_json(file_at(file).read(MAX_SETTINGS_BYTES), tuple[str, ...])
        if names != self._taxonomy.names:
            raise RequestError(
                f"{file} lists other classes than the data's {self._taxonomy.name}. "
                "Choose the same with --taxonomy."
            )


def _matched(root: Path, dataset: Dataset) -> dict[str, Path]:
    """Each file goes by every ending of its path; a frame takes the first name that it has."""
    by_name = defaultdict(list)
    for file in sorted(root.rglob("*.[pP][nN][gG]")):
        parts = file.relative_to(root).with_suffix("").parts
        for start in range(len(parts)):
            by_name["/".join(parts[start:])].append(file)
    last_parts = Counter(_last_part(sample) for sample in dataset)
    files = {}
    for sample in dataset:
        found = next((by_name[name] for name in _names(sample) if name in by_name), [])
        if not found and last_parts[last := _last_part(sample)] == 1:
            # Only at the top: in a folder, it may be another split's or camera's frame.
            found = [f for f in by_name[last] if f.relative_to(root).with_suffix("") == Path(last)]
        if len(found) != 1:
            cause = f"several masks ({found[0]}, {found[1]})" if found else "no mask"
            raise MissingError(f"{root} has {cause} for {sample.key}. Name it {sample.key}.png.")
        files[sample.key] = found[0]
    return files


def _names(sample: Sample) -> list[str]:
    names = [sample.key, sample.key.replace("/", "_")]
    if sample.scene and sample.camera_name:
        scene, camera = sample.scene.replace("_", ""), sample.camera_name.replace("_", "")
        names += [
            f"{scene}_{kind}_{camera}_{sample.frame_number:09d}" for kind in ("label", "camera")
        ]
    return names


def _last_part(sample: Sample) -> str:
    return sample.key.split("/", 2 if sample.scene else 1)[-1]
