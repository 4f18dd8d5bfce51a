"""Time the calls and commands that have no peer to compare with, on synthetic drives and CamVid."""

import os
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import milliseconds, real_data, run_module

COMMANDS = [
    "demo {out}",
    "convert drive --to csv -o {out}",
    "convert drive --to mcap -o {out}",
    "convert drive --to semantic-kitti -o {out}",
    "project drive --camera front_center --as depth --accumulate 1 --dense -o {out}",
    "visualize drive -o {out}.png",
    "visualize drive --show bus -o {out}.png",
    "visualize drive -o {out}.mp4",
    "visualize drive -o {out}.rrd",
    "map drive -o {out}",
    "calibrate lidars drive -o {out}",
    "calibrate cameras moving -o {out}",
    "train camvid --steps 20 --set validate_every=0 -o run",
    "evaluate camvid --checkpoint run --limit 1",
    "evaluate camvid --checkpoint run",
    "predict camvid --checkpoint run --split test -o {out}",
    "benchmark camvid --checkpoint run --limit 10 -o {out}",
    "demo {out} --baselines",
]


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    dataset = ta.open("drive")
    drive = dataset.drive()
    t = drive.start_us + 1_500_000
    sample, sweep = drive.surround(t)["front_center"], drive.sweep(t)
    times, uv = np.arange(t, t + 100_000), sample.camera.project(sample.lidar()).uv
    yield "ds[key]", lambda: dataset[sample.key]
    yield "ds.select(start=, end=)", lambda: dataset.select(start=1, end=2)
    yield "sample.bus()", sample.bus
    yield "signal.at(100,000 times)", lambda: drive.bus["vehicle_speed"].at(times)
    yield "drive.poses().at(t)", lambda: drive.poses().at(t)
    yield "drive.surround(t)", lambda: drive.surround(t)
    yield "drive.accumulate(1 s)", lambda: drive.accumulate(t - 500_000, t + 500_000)
    yield "drive.colors(sweep, t)", lambda: drive.colors(sweep, t)
    yield "drive.depth(sample, seconds=1)", lambda: drive.depth(sample, seconds=1)
    yield "drive.depth(sample, dense=True)", lambda: drive.depth(sample, dense=True)
    yield "camera.unproject(a cloud's pixels)", lambda: sample.camera.unproject(uv)


def traced_megabytes(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    Path("camvid").symlink_to(real_data() / "camvid")
    ta.synthetic.write_drive("drive", seconds=2, stationary=0.7, scale=0.25, compress=True)
    ta.synthetic.write_drive("moving", seconds=6, scale=0.25, every=6, compress=True)
    print("Synthetic drives of 2 s and 6 s: six cameras at 480x302, real point counts\n")
    print("| call | ms | peak of its arrays (MB) |\n|---|---|---|")
    for name, call in calls():
        taken = statistics.median(milliseconds(call) for _ in range(5))
        print(f"| `{name}` | {taken:.3g} | {traced_megabytes(call):.1f} |")
    print("\n| command | s | peak of the main process (MB) |\n|---|---|---|")
    for line in COMMANDS:
        taken, peak = run_module(f"tasnir_a2d2 {line}")
        name = line.replace("{out}.", "x.").replace(" -o {out}", "").replace(" {out}", "")
        print(f"| `{name}` | {taken / 1e3:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    os.environ["A2D2_TEST_DATA"] = str(real_data())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
