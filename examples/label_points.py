"""Give every lidar point its class: python label_points.py SRC OUT"""

import sys
from pathlib import Path

import numpy as np

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
source, out = sys.argv[1], Path(sys.argv[2])
dataset = ta.open(source).select(has=["lidar", "label"]).relabeled("xmuda-10")

counts = np.zeros(256, int)
for sample in dataset:
    cloud, labels = sample.lidar(frame="vehicle"), sample.point_labels()
    path = out / f"{sample.key}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, xyz=cloud.xyz, reflectance=cloud.reflectance, label=labels)
    counts += np.bincount(labels, minlength=256)

for name, count in zip(dataset.taxonomy.names, counts, strict=False):
    print(f"{name:15}{count:10,}")
