"""What xMUDA's loader takes from an export: its files, and the arrays of each pickle."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def described(entry, root):
    arrays = {name: entry[name] for name in ("points", "seg_labels", "points_img")}
    assert all(type(array) is np.ndarray and array.flags.writeable for array in arrays.values())
    with Image.open(root / entry["camera_path"]) as image:
        colors = np.array(image)[tuple(entry["points_img"].astype(np.int64).T)]
    return {
        **entry,
        **{name: array.tolist() for name, array in arrays.items()},
        "types": [array.dtype.name for array in arrays.values()],
        "colors": colors.tolist(),
    }


root = Path(sys.argv[1])
splits = {path.stem: pickle.loads(path.read_bytes()) for path in root.glob("preprocess/*.pkl")}
assert all(type(entries) is list for entries in splits.values())
splits = {name: [described(entry, root) for entry in entries] for name, entries in splits.items()}
print(json.dumps({"numpy": np.__version__, "splits": splits}))
