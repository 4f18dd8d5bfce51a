"""`check` and `stats` beside careful OpenCV and NumPy scripts, and how often `check` is right.

python -m benchmarks.checking [FRAMES]    times both, on copies of the real A2D2 frame
python -m benchmarks.checking rates [N]   verdicts on every N-th frame that set no threshold
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.checking_peer import Script
from benchmarks.harness import compare, real_data, report
from benchmarks.real_frames import compose
from devkit.arrays import Array
from tasnir_a2d2.checks.alignment import judge
from tasnir_a2d2.checks.edges import Edges
from tasnir_a2d2.checks.outlines import label_borders, strongest_edges
from tasnir_a2d2.checks.suspects import raw_camera


def speed(frames: int) -> None:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = compose(real_data(), Path(name), frames)
        script, dataset = Script(folder), ta.open(folder)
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
