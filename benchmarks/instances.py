"""The accuracy of derived instances, compared with plain connected regions. Nothing is timed."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import real_data
from devkit.arrays import RunLengths
from devkit.datasets.a2d2.instances import INSTANCE_CLASSES, derive_instances

CLASSES = ta.taxonomy("a2d2-55")
OCCLUDERS = "pole", "trunk", "two poles", "rail", "fence", "pedestrian", "car"
NEIGHBOURS = (
    *(f"pair behind a {name}" for name in ("pole", "trunk", "hedge", "rail", "fence")),
    "pair in the open",
)
# The seeds and the number of frames for each scale. The thresholds were tuned on seeds 0 to 12.
_WORLDS = {0.25: (range(100, 104), 30), 0.5: (range(104, 107), 15), 1.0: (range(107, 110), 8)}
# One pixel (u, v) of each real object that is fully visible.
_WHOLE_OBJECTS = {
    "20180807_145028/front_center/6882": [
        *[(1300, 704), (1071, 940), (987, 678)],  # cars
        *[(830, 683), (1867, 717), (1396, 702)],  # a pedestrian and two cyclists
    ],
    "20181107_132300/front_center/2994": [(859, 677), (975, 700), (1523, 868)],
    "20181107_133258/front_center/250": [(1639, 697), (1081, 751)],
    "20181108_141609/front_center/11097": [(919, 696), (786, 728), (1026, 668)],
}
Scene = tuple[np.ndarray, np.ndarray]
"""A label and its true instances."""
Silhouette = tuple[str, np.ndarray]
"""A class name and a mask."""


class PanopticQuality:
    """Panoptic quality (PQ) over frames. Two objects match if their IoU is over 0.5."""

    def __init__(self) -> None:
        self.by_class: dict[int, Counter[str]] = defaultdict(Counter)

    def add(self, truth: np.ndarray, derived: np.ndarray) -> None:
        runs = RunLengths.of(truth, derived)
        shared, true_areas, areas = Counter(), Counter(), Counter()
        columns = runs.values(truth), runs.values(derived), runs.lengths
        for true, found, pixels in zip(*(column.tolist() for column in columns), strict=True):
            if true:
                shared[true, found] += pixels
                true_areas[true] += pixels
                areas[found] += pixels
        for true, pixels in true_areas.items():
            self.by_class[true >> 10].update(true=1, pixels=pixels)
        for found, pixels in areas.items():
            self.by_class[found >> 10].update({"found": 1} if found & 1023 else {"crowd": pixels})
        for (true, found), pixels in shared.items():
            iou = pixels / (true_areas[true] + areas[found] - pixels)
            if found & 1023 and iou > 0.5:
                self.by_class[true >> 10]["iou"] += iou
            elif not found & 1023 and pixels > true_areas[true] / 2:
                self.by_class[true >> 10]["in crowd"] += 1

    def pooled(self, *, strict: bool) -> float:
        """Return the PQ with all classes counted together."""
        return self._quality(sum(self.by_class.values(), Counter()), strict)

    def class_mean(self, *, strict: bool) -> float:
        """Return the PQ averaged over the classes, as COCO reports it."""
        return float(np.nanmean([self._quality(sums, strict) for sums in self.by_class.values()]))

    def crowd_share(self) -> float:
        """Return the fraction of the true objects' pixels that lie in crowd regions."""
        total = sum(self.by_class.values(), Counter())
        return total["crowd"] / total["pixels"]

    @staticmethod
    def _quality(sums: Counter[str], strict: bool) -> float:
        """Compute PQ. An unmatched object in a crowd is ignored, as in COCO, unless `strict`."""
        objects = sums["true"] + sums["found"] - sums["in crowd"] * (not strict)
        return 200 * sums["iou"] / objects if objects else np.nan


def connected_regions(label: np.ndarray) -> np.ndarray:
    """Make an instance of each connected region of one sub-colour."""
    instances, count = np.zeros(label.shape, np.uint16), 0
    for label_id, name in enumerate(CLASSES.names):
        kind = INSTANCE_CLASSES.get(name.rstrip(" 1234"))
        if kind and (mask := label == label_id).any():
            found, regions = cv2.connectedComponents(mask.view(np.uint8))
            instances[mask] = regions[mask] + count + (kind << 10)
            count += found - 1
    return instances


def small_objects_as_crowd(truth: np.ndarray) -> np.ndarray:
    """Mark true objects under 100 pixels at 1920x1208 as crowd, which gives an upper bound."""
    is_small = np.bincount(truth.ravel()) < 100 * truth.size / (1920 * 1208)
    return np.where(is_small[truth], truth >> 10 << 10, truth)


def town_scenes(scale: float, seeds: Iterable[int], frames: int) -> Iterator[Scene]:
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            ta.synthetic.write_labelled(
                folder, frames=frames, scale=scale, seed=seed, lidar_density=0.001
            )
            for sample in ta.open(folder).relabeled(CLASSES):
                yield sample.label(), sample.instances()


def real_silhouettes(real: ta.Dataset) -> list[Silhouette]:
    silhouettes = []
    for key, pixels in _WHOLE_OBJECTS.items():
        label = real.relabeled(CLASSES)[key].label()
        for u, v in pixels:
            regions = cv2.connectedComponents((label == label[v, u]).view(np.uint8))[1]
            mask = (regions == regions[v, u]).view(np.uint8)
            left, top, width, height = cv2.boundingRect(mask)
            name = CLASSES.names[label[v, u]].rstrip(" 1234")
            silhouettes.append((name, mask[top : top + height, left : left + width]))
    return silhouettes


def painted_scenes(silhouettes: list[Silhouette], case: str, seeds: range) -> Iterator[Scene]:
    """Yield labels with real outlines, 30 to 200 pixels high, before bushes or a house."""
    for seed, (number, (name, mask)) in product(seeds, enumerate(silhouettes)):
        rng = np.random.default_rng([seed, number])
        height = round(30 * (200 / 30) ** rng.random())
        label = np.full((1208, 1920), CLASSES.index("RD normal street"), np.uint8)
        label[: 700 - height // 4] = CLASSES.index(rng.choice(["Nature object", "Buildings"]))
        scene = label, np.zeros(label.shape, np.uint16)
        width = _paint_object(scene, rng, (name, mask), 600, 700, height)
        if case in NEIGHBOURS:
            _add_neighbour(
                scene, rng, _random_silhouette(silhouettes, name, rng), case, width, height
            )
        elif case in ("pedestrian", "car"):
            front = _random_silhouette(silhouettes, case.title(), rng)
            middle, nearness = 600 + width * rng.uniform(0.3, 0.7), rng.uniform(1.1, 1.4)
            left = round(middle - height * nearness * front[1].shape[1] / len(front[1]) / 2)
            bottom = 700 + round(height * (nearness - 1))
            _paint_object(scene, rng, front, left, bottom, height * nearness, index=2, sub_color=2)
        else:
            _paint_occluder(label, rng, case, width, height)
        scene[1][label >= CLASSES.index("Traffic signal 1")] = 0
        yield scene


def _random_silhouette(
    silhouettes: list[Silhouette], name: str, rng: np.random.Generator
) -> Silhouette:
    of_class = [silhouette for silhouette in silhouettes if silhouette[0] == name]
    return of_class[rng.integers(len(of_class))]


def _paint_object(
    scene: Scene,
    rng: np.random.Generator,
    silhouette: Silhouette,
    left: int,
    bottom: int,
    height: float,
    index: int = 1,
    sub_color: int = 1,
) -> int:
    """Paint an object, and return its width."""
    (name, mask), height = silhouette, round(height)
    width = round(height * mask.shape[1] / len(mask))
    mask = cv2.resize(mask * 255, (width, height))[:, :: rng.choice([-1, 1])] > 127
    values = CLASSES.index(f"{name} {sub_color}"), INSTANCE_CLASSES[name] << 10 | index
    for image, value in zip(scene, values, strict=True):
        image[bottom - height : bottom, left : left + width][mask] = value
    return width


def _add_neighbour(
    scene: Scene, rng: np.random.Generator, other: Silhouette, case: str, width: int, height: int
) -> None:
    """Paint a second object of the same sub-colour, and what hides the gap between the two."""
    label, occluder = scene[0], case.split()[-1]
    thickness = max(2, round(height * rng.uniform(0.05, 0.25)))
    widest_gap = thickness if occluder in ("pole", "trunk") else height
    gap, nearness = int(rng.integers(1, widest_gap + 1)), rng.uniform(0.8, 1.25)
    bottom = 700 + round(height * (nearness - 1))
    both = (
        width
        + gap
        + _paint_object(scene, rng, other, 600 + width + gap, bottom, height * nearness, 2)
    )
    if occluder in ("pole", "trunk"):
        left = 600 + width - int(rng.integers(thickness - gap + 1))
        name = "Poles" if occluder == "pole" else "Nature object"
        label[:900, left : left + thickness] = CLASSES.index(name)
    elif occluder == "hedge":
        label[700 - height // 2 : 900] = CLASSES.index("Nature object")
    elif occluder in ("rail", "fence"):
        _paint_occluder(label, rng, occluder, both, height)


def _paint_occluder(
    label: np.ndarray, rng: np.random.Generator, case: str, width: int, height: int
) -> None:
    def bar(name: str, share: float, thickness: float, upright: bool) -> None:
        u, v = (600 + width * share, 700 - height / 2)
        if not upright:
            u, v = 600 + width / 2, 700 - height * share
        box = cv2.boxPoints(((u, v), (max(thickness, 1), 900), lean + 90 * (not upright)))
        cv2.fillConvexPoly(label, box.round().astype(np.int32), CLASSES.index(name))

    lean, side = rng.uniform(-5, 5), min(width, height)
    if case == "pole":
        bar("Poles", rng.uniform(0.1, 0.9), side * rng.uniform(0.03, 0.25), True)
    elif case == "trunk":
        bar("Nature object", rng.uniform(0.2, 0.8), side * rng.uniform(0.15, 0.5), True)
    elif case == "two poles":
        for share in rng.uniform(0.1, 0.45), rng.uniform(0.55, 0.9):
            bar("Poles", share, side * rng.uniform(0.03, 0.2), True)
    elif case == "rail":
        bar("Road blocks", rng.uniform(0.2, 0.6), height * rng.uniform(0.1, 0.25), False)
    else:
        step = height * rng.uniform(0.15, 0.35)
        for upright, length in (True, width), (False, height):
            for offset in np.arange(-step * rng.random(), length + step, step):
                bar("Grid structure", offset / length, step / 4, upright)


def _print_rows(title: str, scenes: Iterable[Scene], *, with_bound: bool = False) -> None:
    scores = defaultdict(PanopticQuality)
    for label, truth in scenes:
        scores["regions"].add(truth, connected_regions(label))
        scores["derived"].add(truth, derive_instances(label, CLASSES))
        if with_bound:
            scores["upper bound"].add(truth, small_objects_as_crowd(truth))
    for method, score in scores.items():
        ways = product([score.class_mean, score.pooled], [False, True])
        figures = " | ".join(f"{way(strict=strict):.1f}" for way, strict in ways)
        print(f"| {title} | {method} | {figures} | {score.crowd_share():.2%} |", flush=True)


def main() -> None:
    real = ta.open(real_data() / "a2d2").select(has="label")
    print("| scenes | method | PQ | strict | pooled PQ | pooled, strict | crowd pixels |")
    print("|---" * 7 + "|")
    for scale, (seeds, frames) in _WORLDS.items():
        _print_rows(f"town, scale {scale}", town_scenes(scale, seeds, frames), with_bound=True)
    silhouettes = real_silhouettes(real)
    for case in OCCLUDERS + NEIGHBOURS:
        _print_rows(case, painted_scenes(silhouettes, case, range(100, 110)))
    print("\n| real label | regions | objects | smallest object | crowd pixels |")
    print("|---" * 5 + "|")
    for sample in real.relabeled(CLASSES):
        instances = sample.instances(derived=True)
        values, areas = np.unique(instances[instances > 0], return_counts=True)
        objects = areas[values & 1023 > 0]
        regions = len(np.unique(connected_regions(sample.label()))) - 1
        crowd = 1 - objects.sum() / areas.sum()
        print(f"| {sample.key} | {regions} | {len(objects)} | {objects.min()} | {crowd:.2%} |")


if __name__ == "__main__":
    main()
