"""Write the frames with 3D boxes for OpenPCDet: python export_for_3d_detector.py SRC OUT"""

import sys
from collections import Counter
from pathlib import Path

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
source, out = sys.argv[1], Path(sys.argv[2]) / "kitti"
print(ta.convert(ta.open(source).select(has="boxes"), out, to="kitti"))

for split in sorted((out / "ImageSets").iterdir()):
    labels = [out / f"training/label_2/{name}.txt" for name in split.read_text().split()]
    types = Counter(row.split()[0] for path in labels for row in path.read_text().splitlines())
    print(f"{split.stem:15}{len(labels):7,} frames", dict(types.most_common()))
