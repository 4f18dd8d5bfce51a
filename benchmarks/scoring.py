"""`evaluate` beside nuscenes-devkit, and beside careful NumPy scripts."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import Row, compare, milliseconds, real_data, report, run_module
from benchmarks.real_frames import SCENE, compose, frame_path
from devkit.metrics.boxes import BoxArrays, BoxScores, match_boxes

BOX_FRAMES, PREDICTIONS, TRUE_BOXES, FRAMES = 12_497, 100, 8, 200
SIZES = {"Car": (4.4, 1.8, 1.5), "Pedestrian": (0.8, 0.7, 1.7), "Truck": (9, 2.5, 3.2)}
NAMES, ROOT = [*SIZES], Path(__file__).parents[1]


def random_boxes(rng: np.random.Generator, count: int) -> BoxArrays:
    classes = rng.choice(3, count, p=[0.7, 0.2, 0.1])
    metres, bearing = rng.uniform(6, 75, count), rng.uniform(-0.4, 0.4, count)
    place = metres * np.cos(bearing), metres * np.sin(bearing), rng.normal(-0.4, 0.1, count)
    sizes = np.array([*SIZES.values()])[classes] * rng.uniform(0.9, 1.1, (count, 3))
    values = np.column_stack([*place, sizes, rng.uniform(-3, 3, count)])
    return BoxArrays(values, classes, np.ones(count, bool), rng.random(count) / 2)


def random_frames(count: int) -> list[tuple[BoxArrays, BoxArrays]]:
    """Each true box has two predictions near it. The other predictions are false alarms."""
    rng, frames, near = np.random.default_rng(0), [], slice(2 * TRUE_BOXES)
    for _ in range(count):
        truth, found = random_boxes(rng, TRUE_BOXES), random_boxes(rng, PREDICTIONS)
        found.values[near] = truth.values.repeat(2, 0) + rng.normal(0, 0.07, (2 * TRUE_BOXES, 7))
        found.classes[near], found.scores[near] = truth.classes.repeat(2), 2 * found.scores[near]
        frames.append((truth, found))
    return frames


def box_metrics(frames: list[tuple[BoxArrays, BoxArrays]], folder: Path) -> Row:
    """Ours include the two APs by overlap, which nuscenes-devkit does not have."""
    found = {}

    def ours() -> None:
        matches = [match_boxes(*frame, np.array([0.7, 0.5, 0.7])) for frame in frames]
        for class_id, scores in BoxScores.by_class(matches, np.zeros(len(frames), int)).items():
            found[NAMES[class_id]] = scores.average_precisions() | scores.errors()

    def listed(boxes: BoxArrays) -> list[list[object]]:
        rows = zip(boxes.classes, boxes.values.tolist(), boxes.scores.tolist(), strict=True)
        return [[NAMES[class_id], *values, score] for class_id, values, score in rows]

    match_boxes(*frames[0], np.ones(3))  # compiles
    our_time = milliseconds(ours)
    sides = [{str(i): listed(frame[side]) for i, frame in enumerate(frames)} for side in (0, 1)]
    (folder / "boxes.json").write_text(json.dumps(sides))
    python = Path(os.environ.get("A2D2_READERS", ROOT / ".venv-readers"), "bin", "python")
    script = ROOT / "tests/tasnir_a2d2/scoring/readers/score_nuscenes.py"
    peer = json.loads(subprocess.check_output([python, "-I", script, folder / "boxes.json"]))
    for name, figures in peer["by_class"].items():
        assert all(abs(found[name][figure] - value) < 1e-6 for figure, value in figures.items())
    return Row("box metrics, against nuscenes-devkit", our_time / 1e3, peer["seconds"], 5, "s")


def write_boxes(frames: list[tuple[BoxArrays, BoxArrays]], folder: Path) -> str:
    """Write frames with the real scan and KITTI results, and return the command to score them."""
    data, results = compose(real_data(), folder / "data", 0), folder / "results"
    scan = next((real_data() / "a2d2").rglob("*_lidar_*.npz"))
    results.mkdir()
    for number, (truth, found) in enumerate(frames):
        entries = {
            f"box_{i}": {
                "class": NAMES[c],
                "center": v[:3],
                "size": v[3:6],
                "axis": [0, 0, 1],
                "rot_angle": v[6],
            }
            for i, (c, v) in enumerate(zip(truth.classes, truth.values.tolist(), strict=True))
        }
        frame_path(data / SCENE, "label3D", number, "json").write_text(json.dumps(entries))
        frame_path(data / SCENE, "lidar", number, "npz").symlink_to(scan)
        x, y, z, length, width, height, yaw = found.values.T
        columns = height, width, length, -y, height / 2 - z, x, -yaw - np.pi / 2, found.scores
        line = "%s -1 -1 0.0000 100.0000 100.0000 200.0000 200.0000" + " %.4f" * 8 + "\n"
        rows = zip(found.classes, np.transpose(columns).tolist(), strict=True)
        text = "".join(line % (NAMES[class_id], *row) for class_id, row in rows)
        (results / f"{SCENE}_front_center_{number}.txt").write_text(text)
    return f"tasnir_a2d2 evaluate {data} --predictions {results} --split all"


class Script:
    """What a careful user would write with OpenCV and NumPy. It does not find hidden points."""

    def __init__(self, data: Path, results: Path) -> None:
        self.scene, self.results = data / SCENE, results
        classes, stored = ta.taxonomy("a2d2-38"), ta.taxonomy("a2d2-55")
        self.ids = np.zeros(1 << 24, np.uint8)
        self.ids[np.array(stored.colors) @ (1 << 16, 1 << 8, 1)] = classes.lookup_from(stored)[:55]
        self.camera = ta.open(data)[0].camera

    def label(self, number: int) -> np.ndarray:
        return cv2.imread(frame_path(self.scene, "label", number, "png"))

    def project(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        points = np.load(frame_path(self.scene, "lidar", number, "npz"))["points"]
        (k1, k2, _, _, k3), matrix = self.camera.distortion, self.camera.matrix
        rays = -points[:, 1:] / points[:, :1]
        r2 = (rays * rays).sum(axis=1, keepdims=True)
        uv = rays * (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) * matrix.diagonal()[:2] + matrix[:2, 2]
        u, v = np.rint(uv).astype(int).T
        inside = (u >= 0) & (u < 1920) & (v >= 0) & (v < 1208)
        return v[inside], u[inside], points[inside, 0], inside

    def masks(self, number: int) -> np.ndarray:
        packed = cv2.cvtColor(self.label(number), cv2.COLOR_BGR2BGRA).view(np.uint32) & 0xFFFFFF
        predicted = cv2.imread(self.results / f"{number}.png", cv2.IMREAD_UNCHANGED)
        cells = self.ids[packed.ravel()].astype(np.uint16) * 38 + predicted.ravel()
        return np.bincount(cells, minlength=38 * 38)

    def points(self, number: int) -> np.ndarray:
        rows, columns, _, inside = self.project(number)
        truth = self.ids[self.label(number)[rows, columns] @ (1, 1 << 8, 1 << 16)].astype(int)
        predicted = np.load(self.results / f"{number}.npy")[inside]
        return np.bincount(truth * 38 + predicted, minlength=38 * 38)

    def depth(self, number: int) -> np.ndarray:
        rows, columns, truth, _ = self.project(number)
        stored = cv2.imread(self.results / f"{number}.png", cv2.IMREAD_UNCHANGED)
        kept = (truth > 1) & (truth < 80)
        truth, guess = truth[kept], (stored[rows, columns][kept] / 256).clip(1, 80)
        error, log = guess - truth, np.log(guess / truth)
        deltas = [np.mean(np.abs(log) < power * np.log(1.25)) for power in (1, 2, 3)]
        squares = [np.mean(error**2 / truth), np.mean(error**2) ** 0.5, np.mean(log**2) ** 0.5]
        return np.array([np.mean(np.abs(error) / truth), *squares, log.std(), *deltas])


def dense_tasks(folder: Path, count: int):
    frames = ta.open(data := compose(real_data(), folder / "data", count))
    label, points = np.roll(frames[0].label(), 9, axis=1), frames[0].point_labels(keep_hidden=True)
    smooth = cv2.GaussianBlur(cv2.dilate(frames[0].depth(), np.ones((25, 25))), (0, 0), 9)
    depth = ((smooth + 1) * 256).astype(np.uint16)
    for task, values in ("masks", label), ("points", np.roll(points % 38, 5)), ("depth", depth):
        (results := folder / task).mkdir()
        first = results / ("0.npy" if task == "points" else "0.png")
        np.save(first, values) if task == "points" else cv2.imwrite(first, values)
        for number in range(1, count):
            first.with_stem(str(number)).symlink_to(first)
        script = getattr(Script(data, results), task)
        for workers, title in (1, "one process"), (None, "as by default"):
            options = {"task": task, "predictions": results, "split": "all", "workers": workers}
            yield compare(
                f"{task} for each frame, {title}",
                lambda options=options: ta.evaluate(frames, **options),
                lambda script=script: sum(map(script, range(count))),
                target=2, rounds=1, items=count, warm_up=False,
            )  # fmt: skip


def main(box_frames: int = BOX_FRAMES, dense_frames: int = FRAMES) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, frames = Path(name), random_frames(box_frames)
        rows = [box_metrics(frames, folder), *dense_tasks(folder, dense_frames)]
        report(f"{box_frames:,} frames of random boxes; {dense_frames} full-size real frames", rows)
        for part in frames[: box_frames // 10], frames:
            taken, peak = run_module(write_boxes(part, folder / f"{len(part)}"))
            print(
                f"`evaluate` on {len(part):,} frames of boxes: {taken / 1e3:.1f} s, {peak:.0f} MB"
            )


if __name__ == "__main__":
    main()
