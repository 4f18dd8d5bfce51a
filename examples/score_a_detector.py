"""Export for a 3D detector, and find its worst frame: python score_a_detector.py SRC OUT"""

import sys
from pathlib import Path

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
frames, out = ta.open(sys.argv[1]).select(has="boxes"), Path(sys.argv[2])
print(ta.convert(frames, out / "kitti", to="kitti"))

# Train OpenPCDet or MMDetection3D on out/kitti. This stand-in writes results as they do.
if not (results := out / "results").exists():
    ta.synthetic.write_detections(out / "kitti", results)

scores = ta.evaluate(
    frames, predictions=results, export=out / "kitti", split="all", out=out / "scores"
)
print(scores)
worst = frames.select(key=scores.worst_frames(1))
print(ta.visualize(worst, out / "worst.png", predictions=results, export=out / "kitti"))
