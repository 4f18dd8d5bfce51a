"""Write xMUDA's data, and score the labels that come back: python feed_xmuda.py SRC OUT"""

import pickle
import sys
from pathlib import Path

import numpy as np

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
frames, out = ta.open(sys.argv[1]), Path(sys.argv[2])
print(ta.convert(frames, out / "xmuda", to="xmuda"))

# Give out/xmuda to xMUDA as its preprocess_dir. Its `test.py --pselab` then saves a file like the
# one below. This stand-in for a network calls the low points road, and all others building.
road, building = map(ta.taxonomy("xmuda-10").index, ("road", "building"))
entries = pickle.loads((out / "xmuda/preprocess/train.pkl").read_bytes())
guesses = [np.where(entry["points"][:, 2] < -1.3, road, building) for entry in entries]
np.save(out / "train.npy", np.array([{"pseudo_label_3d": ids} for ids in guesses]))

print(ta.evaluate(frames, predictions=out / "train.npy", export=out / "xmuda"))
