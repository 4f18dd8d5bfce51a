"""Commands on one frame and on hundreds, as whole processes and as calls in a warm process.

`a2d2` holds links to one real frame, and `camvid` and `cwfid` are the real folders.
"""

import os
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import milliseconds, real_data, run_module
from benchmarks.real_frames import compose
from tasnir_a2d2.cli import load_command

FRAMES = 200
SCORE = "evaluate a2d2 --split all --predictions"
COMMANDS = [
    "table a2d2 -o {out}.csv",
    "table camvid -o {out}.csv",
    "info a2d2 --where boxes_car>0",
    "convert a2d2 --to yolo -o {out}",
    "convert a2d2 --to xmuda -o {out}",
    f"{SCORE} boxes --export kitti",
    f"{SCORE} boxes --export kitti -o {{out}}",
    f"{SCORE} boxes2d --export yolo",
    f"{SCORE} instances --export yolo",
    f"{SCORE} points",
    f"{SCORE} depth",
    "visualize a2d2 --show grid -o {out}.png",
    "project cwfid --as ndvi -o {out}",
    "predict camvid --checkpoint model.onnx -o {out}",
]


def prepare() -> None:
    for name in "camvid", "cwfid":
        Path(name).symlink_to(real_data() / name)
    frames = ta.open(compose(real_data(), Path("a2d2"), FRAMES))
    ta.convert(frames.resized(width=96, height=60), "kitti", to="kitti")
    ta.synthetic.write_detections("kitti", "boxes")
    ta.convert(frames, "yolo", to="yolo", segment=True)
    ta.convert(frames[:1], "yolo-boxes", to="yolo")
    for task, export in ("boxes2d", "yolo-boxes"), ("instances", "yolo"):
        Path(task).mkdir()
        text = next(Path(export).glob("labels/*/*.txt")).read_text().replace("\n", " 0.9\n")
        for label in Path("yolo").glob("labels/*/*.txt"):
            Path(task, label.name).write_text(text)
    depth = cv2.dilate(frames[0].depth(), np.ones((25, 25))) + 1
    for task, values in ("points", frames[0].point_labels()), ("depth", depth):
        Path(task).mkdir()
        np.save(f"{task}/0.npy", values)
        for number in range(1, FRAMES):
            Path(f"{task}/{number}.npy").symlink_to("0.npy")
    run = ta.train(ta.open("camvid"), "run", steps=2, validate_every=0)
    ta.export_model(run, "model.onnx")


def call(line: str) -> float:
    """The milliseconds of a command in this process, with an empty cache."""
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        os.environ["A2D2_CACHE"] = f"{folder}/cache"
        name, *arguments = line.format(out=f"{folder}/out").split()
        return milliseconds(lambda: load_command(name).main(arguments, standalone_mode=False))


def main() -> None:
    prepare()
    print(f"| command | 1 frame: call, process (s) | up to {FRAMES}: call, process (s) | MB |")
    print("|---|---|---|---|")
    for line in COMMANDS:
        one, many = (f"{line} --limit {count}" for count in (1, FRAMES))
        call(one)  # imports and compiles
        cells = []
        for command in one, many:
            taken, peak = run_module(f"tasnir_a2d2 {command}")
            cells.append(f"{call(command) / 1e3:.2f}, {taken / 1e3:.2f}")
        print(f"| `{line}` | {' | '.join(cells)} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    os.environ["A2D2_TEST_DATA"] = str(real_data())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
