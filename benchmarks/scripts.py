"""Careful scripts that do a command's job: `python -m benchmarks.scripts JOB SRC OUT`."""

import os
import sys
from collections import Counter
from pathlib import Path


def info(source: Path, out: Path) -> None:
    print(Counter(folder for folder, _, names in os.walk(source) for _ in names))


def pictures(source: Path, out: Path, kind: str) -> None:
    import cv2
    import numpy as np

    from benchmarks.careful import Script

    script = Script(source)
    for index in range(len(script.stems)):
        if kind == "depth":
            picture = np.rint(script.depth(index) * 256).astype(np.uint16)
        else:
            picture = script.overlay(index)
        cv2.imwrite(out / f"{index}.png", picture)


def points(source: Path, out: Path) -> None:
    import numpy as np

    from benchmarks.careful import Script

    script = Script(source)
    for index in range(len(script.stems)):
        rows, columns, xyz = script.pixels(index)
        colors, labels = script.image(index)[rows, columns], script.label(index)[rows, columns]
        np.rec.fromarrays([*xyz.astype("f4").T, *colors.T, labels]).tofile(out / f"{index}.ply")


def hdf5(source: Path, out: Path) -> None:
    """With the fastest compression that h5py brings along."""
    import cv2
    import h5py

    from benchmarks.careful import Script

    script = Script(source)
    with h5py.File(out / "pack.h5", "w") as file:
        for index in range(len(script.stems)):
            instances = cv2.imread(script.path(index, "instance", ".png"), cv2.IMREAD_UNCHANGED)
            arrays = script.image(index), script.label(index), instances, *script.lidar(index)
            for number, array in enumerate(arrays):
                file.create_dataset(f"{index}/{number}", data=array, compression="lzf")


def sheet(source: Path, out: Path) -> None:
    import cv2
    import numpy as np

    from benchmarks.careful import Script

    script = Script(source)
    image, label = script.image(0), cv2.imread(script.path(0, "label", ".png"))
    above = np.zeros_like(image)
    for x, y, _ in script.lidar(0)[0].tolist():
        cv2.circle(above, (round(x * 20), round(604 - y * 20)), 2, (255, 255, 255), -1)
    panels = image, cv2.addWeighted(image, 0.4, label, 0.6, 0), script.overlay(0), above
    small = [cv2.resize(panel, (960, 604), interpolation=cv2.INTER_AREA) for panel in panels]
    cv2.imwrite(out / "sheet.png", np.vstack([np.hstack(small[:2]), np.hstack(small[2:])]))


def main(job: str, source: str, out: str) -> None:
    Path(out).mkdir()
    if job in ("overlay", "depth"):
        pictures(Path(source), Path(out), job)
    elif job in ("check", "stats"):
        from benchmarks.checking_peer import Script

        getattr(Script(Path(source)), job)()
    elif job in globals():
        globals()[job](Path(source), Path(out))
    else:
        from benchmarks import export_peers

        getattr(export_peers, job.replace("-", "_"))(Path(source), Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
