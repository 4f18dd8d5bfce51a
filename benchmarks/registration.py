"""Register randomly warped real VIS+NIR pairs, beside OpenCV's SIFT with MAGSAC++.

The published alignment of each pair counts as the truth. An error is the mean distance from it over
the overlap, in visible pixels. Both sides start from decoded images.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import Row, milliseconds, real_data, report
from devkit.calibration.nir.pyramid import Pyramid
from devkit.calibration.nir.registration import ImagePair, register

SEED = 7100  # the method was developed on seeds below 100


def real_pairs(name: str, count: int = 1) -> list[tuple[np.ndarray, np.ndarray]]:
    """Read aligned pairs, with NIR in its own resolution."""
    pairs = []
    for sample in ta.open(real_data() / name).select(has="nir")[:count]:
        nir = cv2.imdecode(np.frombuffer(sample.encoded("nir"), np.uint8), cv2.IMREAD_GRAYSCALE)
        pairs.append((sample.image(), nir))
    return pairs


def resize_matrix(source: tuple[int, ...], target: tuple[int, ...]) -> np.ndarray:
    x, y = np.divide(target, source)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def random_camera(rng: np.random.Generator, size: tuple[int, ...]) -> tuple[np.ndarray, tuple]:
    """Draw a homography from an image to another camera's, and the size of that camera's image."""
    width, height = size
    resolution, zoom = rng.uniform(0.6, 1.2), np.exp(rng.uniform(np.log(0.7), np.log(1.8)))
    new = round(width * resolution), round(height * resolution * rng.uniform(0.8, 1.25))
    angle, shift = np.radians(rng.uniform(-20, 20)), rng.uniform(-0.12, 0.12, 2) * new
    cos, sin = resolution * zoom * np.cos(angle), resolution * zoom * np.sin(angle)
    u, v = np.divide(new, 2) + shift
    tilt = np.vstack([np.eye(3)[:2], [*rng.uniform(-0.2, 0.2, 2) / width, 1]])
    centre = np.array([[1, 0, -width / 2], [0, 1, -height / 2], [0, 0, 1]])
    return np.array([[cos, -sin, u], [sin, cos, v], [0, 0, 1]]) @ tilt @ centre, new


def warped(pairs: list, rng: np.random.Generator) -> tuple[list, np.ndarray]:
    """Give the pairs another NIR camera, with its own response and noise. Return its truth too."""
    vis_size, nir_size = (image.shape[1::-1] for image in pairs[0])
    warp, size = random_camera(rng, nir_size)
    gain, gamma, result = rng.uniform(0.5, 1.3), rng.uniform(0.7, 1.4), []
    for vis, nir in pairs:
        moved = cv2.warpPerspective(nir, warp, size, flags=cv2.INTER_CUBIC) / 255
        noisy = 255 * gain * moved**gamma + rng.normal(0, 2, moved.shape)
        result.append((vis, noisy.clip(0, 255).astype(np.uint8)))
    return result, resize_matrix(nir_size, vis_size) @ np.linalg.inv(warp)


def error(found: np.ndarray | None, truth: np.ndarray, pair: tuple) -> float:
    """Compute the mean distance between two `vis_from_nir` over the overlap. A refusal is inf."""
    if found is None:
        return np.inf
    vis_size, nir_size = (image.shape[1::-1] for image in pair)
    points = np.dstack(np.meshgrid(*(np.linspace(0, n - 1, 40) for n in nir_size))).reshape(
        -1, 1, 2
    )
    true, ours = (cv2.perspectiveTransform(points, matrix)[:, 0] for matrix in (truth, found))
    inside = ((true >= 0) & (true < vis_size)).all(axis=1)
    return float(np.linalg.norm(true - ours, axis=1)[inside].mean())


def ours(pairs: list) -> np.ndarray | None:
    with suppress(ta.UndeterminedError):
        named = {str(n): ImagePair(*map(Pyramid.of, pair)) for n, pair in enumerate(pairs)}
        return register(named).vis_from_nir
    return None


def sift(pairs: list) -> np.ndarray | None:
    """Pool the matches of all pairs that pass Lowe's ratio test. CLAHE evens out the contrast."""
    detector, clahe, points = cv2.SIFT.create(4000), cv2.createCLAHE(3.0), []
    for vis, nir in pairs:
        greys = nir, cv2.extractChannel(vis, 0)  # red, as ours uses
        (source, one), (target, other) = (
            detector.detectAndCompute(clahe.apply(grey), None) for grey in greys
        )
        for best, second in cv2.BFMatcher().knnMatch(one, other, 2):
            if best.distance < 0.8 * second.distance:
                points.append((source[best.queryIdx].pt, target[best.trainIdx].pt))
    if len(points) < 4:
        return None
    return cv2.findHomography(*np.float32(points).transpose(1, 0, 2), cv2.USAC_MAGSAC, 3.0)[0]


def rows(warps: int, seed: int) -> Iterator[Row]:
    for name, count, limit in ("epfl", 1, 1), ("goose", 1, 2), ("cwfid", 3, 2):
        aligned, rng = real_pairs(name, count), np.random.default_rng(seed)
        times, errors = {ours: [], sift: []}, {ours: [], sift: []}
        for _ in range(warps):
            pairs, truth = warped(aligned, rng)
            for method in ours, sift:
                found = []
                times[method].append(milliseconds(partial(_run, method, pairs, found)))
                errors[method].append(error(found[0], truth, pairs[0]))
        accuracy = " and ".join(
            f"median {np.median(e):.2f} px, worst {max(e):.2f}, "
            f"{sum(np.less(e, limit))} within {limit} px"
            for e in errors.values()
        )
        medians = np.median(times[ours]), np.median(times[sift])
        yield Row(f"{name}, {count} pair{'s' * (count > 1)} ({accuracy})", *medians, 2)


def _run(method, pairs: list, results: list) -> None:
    results.append(method(pairs))


def main(warps: int = 12, seed: int = SEED) -> None:
    report(f"NIR registration against SIFT with MAGSAC++, {warps} random warps", rows(warps, seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
