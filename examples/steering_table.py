"""Write a table for end-to-end steering, and score the baseline of holding the wheel still.

    python examples/steering_table.py SRC OUT

SRC needs a bus file: a drive, or labelled frames with camera_lidar_semantic_bus.
"""

import argparse
import csv
import math
from pathlib import Path

import tasnir_a2d2 as ta

HORIZONS = (0.25, 0.5, 1.0)


def main(source: Path, out: Path) -> None:
    dataset = ta.open(source).select(camera="front_center")
    ta.convert(dataset, out, to="csv", horizons=HORIZONS)
    with (out / "steering.csv").open(newline="", encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    print(f"Wrote {len(rows)} rows to {out / 'steering.csv'}. dataset[row['key']] has the image.")
    for horizon in HORIZONS:
        columns = "steering_wheel_angle", f"steering_wheel_angle_in_{horizon:g}s"
        pairs = [[row.get(column) for column in columns] for row in rows]
        if errors := [abs(float(later) - float(now)) for now, later in pairs if now and later]:
            mean = math.degrees(sum(errors) / len(errors))
            print(f"Holding the wheel for {horizon:g} s is {mean:.1f} degrees off on average.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="SRC", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path)
    main(**vars(parser.parse_args()))
