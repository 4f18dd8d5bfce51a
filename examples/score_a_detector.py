"""Export for a 3D detector, and find its worst frame: python score_a_detector.py SRC OUT"""

import random
import sys
from pathlib import Path

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
frames, out = ta.open(sys.argv[1]).select(has="boxes"), Path(sys.argv[2])
print(ta.convert(frames, out / "kitti", to="kitti"))

# Train OpenPCDet or MMDetection3D on out/kitti. This stand-in for their results moves each label.
random.seed(0)
(results := out / "results").mkdir(exist_ok=True)
for label in sorted((out / "kitti/training/label_2").iterdir()):
    rows = [line.split() for line in label.read_text().splitlines()]
    for row in rows:
        row[13] = f"{float(row[13]) + random.gauss(0, 0.4):.2f}"  # the distance ahead
        row.append(f"{random.uniform(0.3, 1):.2f}")  # the score
    (results / label.name).write_text("".join(" ".join(row) + "\n" for row in rows))

scores = ta.evaluate(
    frames, predictions=results, export=out / "kitti", split="all", out=out / "scores"
)
print(scores)
worst = frames.select(key=scores.worst_frames(1))
print(ta.visualize(worst, out / "worst.png", predictions=results, export=out / "kitti"))
