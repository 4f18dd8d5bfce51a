"""Write the frames that have 3D boxes in KITTI's layout, ready for OpenPCDet or MMDetection3D.

python examples/export_for_3d_detector.py SRC OUT
"""

import argparse
from collections import Counter
from pathlib import Path

import tasnir_a2d2 as ta

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("src", metavar="SRC", help="A2D2's folder, or a pack")
parser.add_argument("out", metavar="OUT", type=Path, help="a new folder, or one to resume")
arguments = parser.parse_args()

frames = ta.open(arguments.src).select(has="boxes")
report = ta.convert(frames, arguments.out / "kitti", to="kitti")
print(report)

for path in sorted((report.out / "ImageSets").iterdir()):
    labels = [report.out / f"training/label_2/{name}.txt" for name in path.read_text().split()]
    types = Counter(row.split()[0] for file in labels for row in file.read_text().splitlines())
    print(
        f"{path.stem}: {len(labels):,} frames", *(f"{n:,} {t}" for t, n in types.items()), sep=", "
    )
