"""Draw a drive as an image, a video and a Rerun recording: python view_drive.py SRC OUT"""

import sys
from pathlib import Path

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
source, out = sys.argv[1], Path(sys.argv[2])
dataset = ta.open(source)
if not dataset.drives:
    sys.exit(f"{source} has no drive.")
drive = dataset.drive(dataset.drives[0])

middle = (drive.start_us + drive.end_us) // 2
print("cameras:", *drive.surround(middle))
print("sweep:", drive.sweep(middle))
print("speed:", drive.bus["vehicle_speed"].at(middle), "m/s")

first_seconds = drive.dataset.select(end=5)
try:
    # The last two need the viz-headless extra.
    for name in "surround.png", "surround.mp4", "recording.rrd":
        print(ta.visualize(first_seconds, out / name))
except ta.Error as error:
    sys.exit(str(error))
