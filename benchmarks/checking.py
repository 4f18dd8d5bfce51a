"""`check` and `stats` beside careful OpenCV and NumPy scripts, and how often `check` is right.

python -m benchmarks.checking [FRAMES]    times both, on copies of the real A2D2 frame
python -m benchmarks.checking rates [N]   verdicts on every N-th held-out frame
python -m benchmarks.checking stored      verdicts on synthetic drives, raw and undistorted
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.checking_peer import Script
from benchmarks.harness import compare, real_data, report
from benchmarks.real_frames import compose
from benchmarks.table import use_empty_cache
from devkit.arrays import Array
from tasnir_a2d2.checks.alignment import (
    Edges,
    judge_alignment,
    label_borders,
    raw_camera,
    strongest_edges,
)
from tasnir_a2d2.checks.distortion import DistortionEvidence
from tasnir_a2d2.synthetic.rig import CAMERAS, LIDARS, Misalignment


def speed(frames: int) -> None:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as cache:
        use_empty_cache(Path(cache))
        folder = compose(real_data(), Path(name), frames)
        script, dataset = Script(folder), ta.open(folder)
        counted = sum(ta.stats(dataset, workers=1)["instances"].values())
        if ta.check(dataset).errors or not all(script.check()) or counted != script.stats()[1]:
            sys.exit("The two sides disagree.")

        def uncached_stats(dataset: ta.Dataset, workers: int) -> None:
            use_empty_cache(Path(cache))
            ta.stats(dataset, workers=workers)

        jobs = {"check": (ta.check, script.check), "stats": (uncached_stats, script.stats)}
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
        return judge_alignment(
            edges, strongest_edges(Edges.of(sample.nir()), sample.nir_mask())
        ).state
    return judge_alignment(
        edges, label_borders(sample.label(), edges.step), raw_camera(sample)
    ).state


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


def distorter(folder: Path, camera: str) -> Callable[[Array], Array]:
    """Make a function that turns a camera's undistorted image into a raw one, with OpenCV alone."""
    entry = json.loads((folder / "cams_lidars.json").read_text())["cameras"][camera]
    k, d, m = (np.array(entry[name]) for name in ("CamMatrixOriginal", "Distortion", "CamMatrix"))
    width, height = entry["Resolution"]
    pixels = np.mgrid[:height, :width][::-1].reshape(2, 1, -1).T.astype(np.float32, order="C")
    lens = cv2.fisheye if entry["Lens"] == "Fisheye" else cv2
    table = lens.undistortPoints(pixels, k, d, R=np.eye(3), P=m).reshape(height, width, 2)
    return lambda image: cv2.remap(image, table, None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)


def _misaligned(names: tuple[str, ...], degrees: float) -> dict[str, Misalignment]:
    turns = np.random.default_rng(len(names)).uniform(-degrees, degrees, (len(names), 3))
    return {name: Misalignment(tuple(turn)) for name, turn in zip(names, turns, strict=True)}


# The thresholds were chosen on the seeds 0 to 10.
_DRIVES = {
    "8 s": {"seed": 20},
    "8 s, 960x604": {"seed": 21, "scale": 0.5},
    "8 s, 240x151": {"seed": 22, "scale": 0.125},
    "0.3 s": {"seed": 23, "seconds": 0.3, "every": 1},
    "one frame": {"seed": 24, "seconds": 0.03, "every": 1},
    "standing car": {"seed": 25, "seconds": 1, "stationary": 1, "every": 1, "scale": 0.125},
    "30% of the returns": {"seed": 26, "lidar_density": 0.3},
    "10% of the returns": {"seed": 27, "lidar_density": 0.1},
    "sensors up to 0.6 degrees off, 3 cm of noise": {
        "seed": 28,
        "range_noise": 0.03,
        "camera_errors": _misaligned(CAMERAS, 0.6),
        "lidar_errors": _misaligned(LIDARS, 0.3),
    },
}
_IMAGE_FAULTS = ("unchanged", "dark and noisy", "blurred, sigma 1%", "motion blur, 3%", "mirrored")
_CLOUD_FAULTS = {"lidar 0.5 m late": (0, 0.5), "yaw 2 degrees off": (2, 0)}  # degrees and metres


def _stored_verdicts(folder: Path, camera: str) -> Iterator[tuple[str, str]]:
    """Yield each fault with `right`, `undecided` or `wrong`, for raw and undistorted images."""
    frames = ta.open(folder).select(camera=camera)
    raw, forward = frames.rig.cameras[camera], frames[0].transform_into("vehicle").rotation[0]
    clouds = [sample.lidar() for sample in frames]
    for truth, store in ("undistorted", _CHANGES["unchanged"]), ("raw", distorter(folder, camera)):
        images = [store(sample.image()) for sample in frames]
        for fault in *_IMAGE_FAULTS, *_CLOUD_FAULTS:
            change = _CHANGES.get(fault, _CHANGES["unchanged"])
            degrees, metres = _CLOUD_FAULTS.get(fault, (0, 0))
            turn = cv2.Rodrigues(np.radians([0, 0, degrees]))[0]
            moved = (replace(c, xyz=c.xyz @ turn + metres * forward) for c in clouds)
            pairs = zip(map(Edges.of, map(change, images)), moved, strict=True)
            verdict = reduce(
                add, (DistortionEvidence.of(*pair, raw, forward) for pair in pairs)
            ).verdict()
            yield fault, {truth: "right", "undecided": "undecided"}.get(verdict, "wrong")


def stored_rates() -> None:
    cv2.setNumThreads(1)
    faults = [*_IMAGE_FAULTS, *_CLOUD_FAULTS]
    print("Right (and wrong) verdicts of 12\n\n| the drive |", " | ".join(faults), "|")
    print("|---" * (len(faults) + 1) + "|")
    for title, options in _DRIVES.items():
        with tempfile.TemporaryDirectory() as name:
            ta.synthetic.write_drive(name, **{"seconds": 8, "every": 15} | options)
            counts = Counter(v for camera in CAMERAS for v in _stored_verdicts(Path(name), camera))
        cells = (f"{counts[fault, 'right']} ({counts[fault, 'wrong']})" for fault in faults)
        print("|", " | ".join([title, *cells]), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["rates"]:
        rates(int(sys.argv[2]) if sys.argv[2:] else 1)
    elif sys.argv[1:] == ["stored"]:
        stored_rates()
    else:
        speed(int(sys.argv[1]) if sys.argv[1:] else 16)
