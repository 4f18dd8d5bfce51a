"""Measure how many point labels are wrong, with and without hidden points, in synthetic worlds."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

import tasnir_a2d2 as ta
from tasnir_a2d2.synthetic.scene import Paint, Placed, Scene, assemble, blob, box, rod
from tasnir_a2d2.synthetic.town import LEAVES, car, pedestrian, town, tree, truck

SEEDS = range(101, 105)  # the visibility test was tuned on seeds below 10


def open_ground(seed: int) -> Scene:
    """Build a world unlike the town: guard rails, gantries, leaning poles, bushes and crowds."""
    rng = np.random.default_rng(seed)
    rail, beam = Paint("Road blocks", 0x999999), Paint("Poles", 0x555555)
    models = [
        lambda: pedestrian(0xD9483B),
        lambda: car(0x1F5FB0, tall=rng.random() < 0.5),
        lambda: truck(0xECEEF0),
        lambda: [blob((0, 0, 0.6), rng.uniform(0.5, 1.6, 3), LEAVES)],
        lambda: [rod((0, 0, 0), (rng.uniform(1, 4), 0, 4), 0.12, beam)],
        lambda: tree(rng, rng.uniform(0.8, 1.5)),
    ]
    items = []
    for x, y in rng.uniform(-75, 75, (600, 2)):
        if min(abs(x), abs(y)) > 6 and np.hypot(x, y) > 13:  # the roads stay clear
            kind = rng.choice(len(models), p=[0.35, 0.2, 0.05, 0.15, 0.1, 0.15])
            category = ("Pedestrian", "Car", "Truck", "", "", "")[kind]
            items.append(Placed(models[kind](), x, y, rng.uniform(0, 2 * np.pi), category))
    for yaw in np.arange(4) * np.pi / 2:
        rails = [box((12, 80), (y, y + 0.1), (0.45, 0.8), rail) for y in (-4.6, 4.5)]
        gantry = box((x := rng.uniform(25, 50), x + 0.4), (-6, 6), (4.5, 5.7), beam)
        wall = box((85, 86), (-85, 85), (0, 14), Paint("Buildings", 0xD98B66))
        items.append(Placed([*rails, gantry, wall], 0, 0, yaw))
    return assemble(Paint("RD normal street", 0x686A70), items)


def write_world(folder: Path, world=town, **options) -> Path:
    with patch("tasnir_a2d2.synthetic.labelled.town", world):
        ta.synthetic.write_labelled(folder, **options)
    return folder


def scores(folders: list[Path], keep_hidden: bool = False) -> tuple[float, float, float]:
    """Compute the percentages of wrong labels, wrong pedestrian labels and right labels kept."""
    columns = []
    for folder in folders:
        returns, dataset = ta.synthetic.load_truth(folder).returns, ta.open(folder)
        for sample in dataset.select(has="lidar"):
            cloud = sample.lidar()
            true = returns.label[returns.find(cloud.sensor, cloud.timestamp_us)]
            given = sample.point_labels(keep_hidden=keep_hidden)
            columns.append([true, sample.point_labels(keep_hidden=True), given])
    true, plain, given = np.concatenate(columns, axis=1)
    wrong, pedestrian_id = given != true, dataset.taxonomy.index("Pedestrian")
    shares = wrong[given != ta.IGNORE], wrong[given == pedestrian_id], ~wrong[plain == true]
    return tuple(100 * share.mean() for share in shares)


if __name__ == "__main__":
    print("| world | labels | keep_hidden | wrong | wrong pedestrians | right labels kept |")
    print("|---" * 6 + "|")
    for world, scale in (town, 1), (town, 0.25), (open_ground, 1):
        with tempfile.TemporaryDirectory() as scratch:
            folders = [
                write_world(Path(scratch, str(seed)), world, frames=12, scale=scale, seed=seed)
                for seed in SEEDS
            ]
            for keep_hidden in False, True:
                figures = " | ".join(f"{share:.2f}%" for share in scores(folders, keep_hidden))
                size = f"{1920 * scale:.0f}x{1208 * scale:.0f}"
                print(f"| {world.__name__} | {size} | {keep_hidden} | {figures} |", flush=True)
