"""`check` and `stats` beside careful OpenCV and NumPy scripts, and how often `check` is right.

python -m benchmarks.checking [FRAMES]    times both, on copies of the real A2D2 frame
python -m benchmarks.checking rates [N]   verdicts on every N-th frame that set no threshold
"""

import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import compare, real_data, report
from devkit.arrays import Array
from tasnir_a2d2.checks.alignment import judge
from tasnir_a2d2.checks.edges import Edges
from tasnir_a2d2.checks.outlines import label_borders, strongest_edges
from tasnir_a2d2.checks.suspects import raw_camera

_STEM = "20181107133258_{}_frontcenter_{:09d}{}"
_FILES = {"camera": ".png", "label": ".png", "lidar": ".npz", "label3D": ".json"}


def copies(folder: Path, frames: int) -> None:
    """The real image with its label, and the real cloud and boxes of another frame."""
    real = real_data() / "a2d2"
    shutil.copy(real / "cams_lidars.json", folder)
    shutil.copy(real / "camera_lidar_semantic/class_list.json", folder)
    for kind, suffix in _FILES.items():
        file = next(real.rglob(f"*_{kind}_*{'250' * (suffix == '.png')}{suffix}"))
        for number in range(frames):
            shutil.copy(file, folder / _STEM.format(kind, number, suffix))


class Script:
    """The same jobs by hand: tables built once, and an alignment test on ten fixed rivals."""

    def __init__(self, folder: Path, frames: int) -> None:
        self.folder, self.frames = folder, frames
        colors = json.loads((folder / "class_list.json").read_text())
        self.ids = np.full(1 << 24, 255, np.uint8)
        self.ids[[int(color[1:], 16) for color in colors]] = np.arange(len(colors))
        self.things = [n for n, name in enumerate(colors.values()) if name[-1].isdigit()
                       and not name.startswith("Traffic")]  # fmt: skip
        lens = json.loads((folder / "cams_lidars.json").read_text())["cameras"]["front_center"]
        names = "CamMatrixOriginal", "Distortion", "CamMatrix"
        self.k, self.d, self.m = (np.array(lens[name]) for name in names)

    def path(self, kind: str, number: int) -> Path:
        return self.folder / _STEM.format(kind, number, _FILES[kind])

    def label(self, number: int) -> Array:
        bgra = cv2.cvtColor(cv2.imread(self.path("label", number)), cv2.COLOR_BGR2BGRA)
        return self.ids[bgra.view(np.uint32)[..., 0] & 0xFFFFFF]

    def check(self) -> list[bool]:
        return [self.pictures_agree(n) and self.geometry_agrees(n) for n in range(self.frames)]

    def pictures_agree(self, number: int) -> bool:
        label, image = self.label(number), cv2.imread(self.path("camera", number))
        grey = cv2.pyrDown(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))
        edges = cv2.magnitude(*(cv2.Sobel(grey, cv2.CV_32F, *way) for way in [(1, 0), (0, 1)]))
        half = label[::2, ::2]
        v, u = np.nonzero((half[:-1, :-1] != half[1:, :-1]) | (half[:-1, :-1] != half[:-1, 1:]))
        borders = 2 * np.column_stack([u, v])[::4, None].astype(np.float32)
        rivals = [
            borders + np.float32([x, y]) for x in (-16, 0, 16) for y in (-16, 0, 16) if x or y
        ]
        rivals.append(cv2.undistortPoints(borders, self.k, self.d, P=self.m))
        rivals.append(cv2.undistortPoints(rivals[-1], self.k, self.d, P=self.m))
        own, *others = (cv2.remap(edges, p / 2, None, 1).mean() for p in [borders, *rivals])
        return bool(label.max() < 255 and own > max(others))

    def geometry_agrees(self, number: int) -> bool:
        with np.load(self.path("lidar", number)) as npz:
            names = "points", "col", "row", "reflectance", "timestamp", "lidar_id"
            xyz, col, row, *_ = (npz[name] for name in names)
        uv = self.m[:2, 2] - self.m.diagonal()[:2] * xyz[:, 1:] / xyz[:, :1]
        agrees = bool(np.abs(uv - np.column_stack([col, row])).max() < 1)
        for box in json.loads(self.path("label3D", number).read_text()).values():
            rotation = cv2.Rodrigues(np.multiply(box["axis"], box["rot_angle"]))[0]
            local = (np.array(box["3d_points"]) - box["center"]) @ rotation
            agrees &= np.allclose(2 * np.abs(local), box["size"], atol=0.02)
        return agrees

    def stats(self) -> tuple[Array, int, list[float]]:
        pixels, instances, distances = np.zeros(256), 0, []
        for number in range(self.frames):
            label = self.label(number)
            pixels += (areas := cv2.calcHist([label], [0], None, [256], [0, 256]).ravel())
            for thing in filter(areas.__getitem__, self.things):
                instances += cv2.connectedComponents((label == thing).view(np.uint8))[0] - 1
            boxes = json.loads(self.path("label3D", number).read_text()).values()
            distances += [np.hypot(*box["center"][:2]) for box in boxes]
        return pixels, instances, distances


def speed(frames: int) -> None:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as name:
        copies(folder := Path(name), frames)
        script, dataset = Script(folder, frames), ta.open(folder)
        counted = sum(ta.stats(dataset, workers=1)["instances"].values())
        if ta.check(dataset).errors or not all(script.check()) or counted != script.stats()[1]:
            sys.exit("The two sides disagree.")
        jobs = {"check": (ta.check, script.check), "stats": (ta.stats, script.stats)}
        rows = [
            compare(title, lambda job=job: job(dataset, workers=1), peer, target=2, items=frames)
            for title, (job, peer) in jobs.items()
        ]
        report(f"A frame, of {frames} copies of real A2D2 files, in one thread", rows)


def _moved(image: Array, degrees: float = 0, zoom: float = 1, shift: float = 0) -> Array:
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, zoom)
    matrix[:, 2] += shift * width * np.array([0.8, 0.6])
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


_NOISE = np.random.default_rng(0)
_CHANGES: dict[str, Callable[[Array], Array]] = {
    "unchanged": lambda image: image,
    "dark and noisy": lambda i: cv2.convertScaleAbs(i * 0.03 + _NOISE.normal(6, 2, i.shape)),
    "blurred, sigma 1%": lambda image: cv2.GaussianBlur(image, (0, 0), image.shape[1] / 100),
    "motion blur, 3%": lambda image: cv2.blur(image, (image.shape[1] // 33 | 1, 1)),
    "shifted 1%": lambda image: _moved(image, shift=0.01),
    "shifted 5%": lambda image: _moved(image, shift=0.05),
    "zoomed 4%": lambda image: _moved(image, zoom=1.04),
    "turned 2 degrees": lambda image: _moved(image, degrees=2),
    "mirrored": lambda image: cv2.flip(image, 1),
}


def _held_out(folder: Path) -> Iterator[tuple[str, str, ta.Dataset]]:
    for name, modality in ("camvid", "label"), ("cwfid", "label"), ("cwfid", "nir"):
        dataset = ta.open(real_data() / name)
        yield name, modality, dataset.select(exclude=dataset.select(split="train").keys())
    ta.synthetic.write_labelled(folder, frames=18, scale=0.25, seed=12, lidar_density=0.01)
    yield "synthetic", "label", ta.open(folder).relabeled("a2d2-55")


def _state(sample: ta.Sample, modality: str, image: Array) -> str:
    edges = Edges.of(image)
    if modality == "nir":
        return judge(edges, strongest_edges(Edges.of(sample.nir()), sample.nir_mask())).state
    return judge(edges, label_borders(sample.label(), edges.step), raw_camera(sample)).state


def rates(every: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        sets = [(f"{n} {m}", m, dataset[::every]) for n, m, dataset in _held_out(Path(name))]
        print("Misaligned (and undecided) frames\n\n| the image is |", end="")
        print(*(f" {title}, of {len(dataset)} |" for title, _, dataset in sets), sep="")
        print("|---" * (len(sets) + 1) + "|")
        for change, apply in _CHANGES.items():
            counts = [Counter(_state(s, m, apply(s.image())) for s in part) for _, m, part in sets]
            cells = (f"{count['misaligned']} ({count['undecided']})" for count in counts)
            print("|", " | ".join([change, *cells]), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["rates"]:
        rates(int(sys.argv[2]) if sys.argv[2:] else 1)
    else:
        speed(int(sys.argv[1]) if sys.argv[1:] else 16)
