"""Careful scripts that do a command's job: `python -m benchmarks.scripts JOB SRC OUT`.

Their start-up is timed, so each imports only what it needs, and none the harness.
"""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any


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


def intrinsics(source: Path, out: Path) -> None:
    """It does not judge whether the views determine the lens, and draws nothing."""
    import cv2
    import numpy as np

    board, views = (9, 6), []
    until = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-3
    for file in source.glob("*.png"):
        grey = cv2.imread(file, cv2.IMREAD_GRAYSCALE)
        found, corners = cv2.findChessboardCorners(grey, board)
        if found:
            views.append(cv2.cornerSubPix(grey, corners, (11, 11), (-1, -1), until))
    squares = np.float32([(x, y, 0) for y in range(board[1]) for x in range(board[0])])
    print(cv2.calibrateCamera([squares] * len(views), views, grey.shape[::-1], None, None)[1])


def s3_client() -> Any:
    """With made-up keys, so that none are looked for."""
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    options = Config(region_name="us-east-1", retries={"max_attempts": 0})
    return boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=options, **keys)


def download(source: Path, out: Path) -> None:
    """`source` names the bucket. It verifies nothing."""
    from concurrent.futures import ThreadPoolExecutor

    def fetch(key: str) -> None:
        (out / key).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file(source.name, key, str(out / key))

    s3 = s3_client()
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=source.name)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, pages.search("Contents[].Key")))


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
