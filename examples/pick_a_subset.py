"""Find, save and browse frames with a near pedestrian: python pick_a_subset.py SRC OUT"""

import sys
from pathlib import Path

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
frames, keys = ta.open(sys.argv[1]), Path(sys.argv[2]) / "near_pedestrians.txt"

chosen = frames.select(where="nearest_pedestrian_m < 25")
print(chosen.table(["nearest_pedestrian_m", "boxes_pedestrian"]).sort("nearest_pedestrian_m"))
ta.table(chosen, keys)
print(f"Any command takes these frames with --keys {keys}")

with ta.browse(frames.select(keys=keys), wait=False, open=sys.stdin.isatty()) as browser:
    print(browser.url)
    if sys.stdin.isatty():
        input("Press Enter to stop the server.")
