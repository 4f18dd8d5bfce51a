"""Scores the PNG files and segments in a folder with cityscapesscripts' panoptic quality."""

import json
import sys
from pathlib import Path

from cityscapesscripts.evaluation.evalPanopticSemanticLabeling import pq_compute_single_core

folder = Path(sys.argv[1])
pairs = json.loads((folder / "segments.json").read_text())
categories = {number: {"isthing": 1} for number in range(9)}
counts = pq_compute_single_core(0, pairs, str(folder), str(folder), categories)
by_class = counts.pq_average(categories, isthing=None)[1]
print(json.dumps([100 * by_class[number]["pq"] for number in categories]))
