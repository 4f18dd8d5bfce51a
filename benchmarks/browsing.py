"""`a2d2 browse`: its first page in Chromium, its filters and its thumbnails.

    python -m benchmarks.browsing [--size 0.01]

The frames are links to one real A2D2 frame. For the filters, the table's cache holds random class
shares, brightness and points, since reading 392,556 frames would take hours. A filter is one
request to the server, which gives the first page of keys, all counts and four histograms.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from itertools import chain
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import cv2
import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import Row, milliseconds, real_data, report
from benchmarks.real_frames import SCENE, compose, frame_path
from devkit.core.catalog import Catalog, Group, modality_bits
from devkit.core.table import measures
from devkit.core.table.records import Records
from devkit.datasets.a2d2.index import CAMERAS
from tests.browser import driven_chromium

LABELLED, ALL = 41_277, 392_556
_PAGE, _CONNECTIONS = 60, 6
_VISIBLE_TILES_ARE_DRAWN = """() => {
  const images = [...document.querySelectorAll(".tile img")];
  const visible = images.filter((image) => image.getBoundingClientRect().top < innerHeight);
  return visible.length && visible.every((image) => image.naturalWidth);
}"""


def ask(url: str, name: str, queries: Sequence[dict[str, object]]) -> list[bytes]:
    """Send requests one after the other on one connection, as a browser does."""
    address, bodies = urlsplit(url), []
    connection = HTTPConnection(address.netloc)
    for query in queries:
        connection.request("GET", f"/{address.query.split('=')[1]}/{name}?{urlencode(query)}")
        response = connection.getresponse()
        bodies.append(response.read())
        if response.status != 200:
            sys.exit(f"{name} failed: {bodies[-1].decode()}")
    connection.close()
    return bodies


def wait_for_table(url: str) -> None:
    while json.loads(ask(url, "frames", [{}])[0])["pending"]:
        time.sleep(0.2)


def start(folder: Path) -> tuple[subprocess.Popen[str], str]:
    """Run the command with an empty cache."""
    command = [sys.executable, "-m", "tasnir_a2d2", "browse", str(folder), "--no-open"]
    environment = {**os.environ, "A2D2_CACHE": tempfile.mkdtemp(dir=folder.parent)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=environment, text=True, **pipes)
    return process, process.stdout.readline().strip()


def stop(process: subprocess.Popen[str]) -> None:
    process.send_signal(signal.SIGINT)
    process.communicate()


def first_page(folder: Path, frames: int, rounds: int) -> Iterator[Row]:
    listed, drawn = [], []
    with driven_chromium() as chromium:
        for _ in range(rounds):
            page = chromium.new_page(viewport={"width": 1440, "height": 900})
            begin = time.perf_counter()
            process, url = start(folder)
            try:
                page.goto(url, wait_until="commit")
                page.wait_for_function("() => document.querySelector('.tile')")
                listed.append(1e3 * (time.perf_counter() - begin))
                page.wait_for_function(_VISIBLE_TILES_ARE_DRAWN)
                drawn.append(1e3 * (time.perf_counter() - begin))
            finally:
                page.close()
                stop(process)
    what = f"from the command to the first page of {frames:,} frames; the limit"
    yield Row(what, statistics.median(listed), 3000, 1)
    yield Row("the same, until every visible thumbnail is drawn", statistics.median(drawn), 3000, 1)


def thumbnails(folder: Path, rounds: int) -> Iterator[Row]:
    def load(page: int, **layer: str) -> float:
        numbers = range(page * _PAGE, (page + 1) * _PAGE)
        queries = [{"key": f"{SCENE}/front_center/{n}", **layer} for n in numbers]
        parts = [queries[n::_CONNECTIONS] for n in range(_CONNECTIONS)]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return milliseconds(lambda: list(pool.map(partial(ask, url, "thumbnail"), parts)))

    def script(number: int) -> None:
        image = cv2.imread(frame_path(folder / SCENE, "camera", number, "png"))
        cv2.imencode(".jpg", cv2.resize(image, (384, 242), interpolation=cv2.INTER_AREA))

    process, url = start(folder)
    try:
        load(0)  # until the workers have started
        pages = range(1, rounds + 1)
        new, cached = (statistics.median(map(load, pages)) for _ in range(2))
        labelled = statistics.median(load(page, layer="label") for page in pages)
    finally:
        stop(process)
    yield Row("60 new thumbnails of 1920x1208 frames; the limit", new, 2000, 1)
    yield Row("the same with labels; the limit", labelled, 2000, 1)
    yield Row("60 cached thumbnails; the limit", cached, 200, 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        peer = milliseconds(lambda: list(pool.map(script, range(_PAGE))))
    yield Row("60 new thumbnails; OpenCV in threads, without a server", new, peer)


class ListedFrames(ta.Source):
    """Frames in 23 scenes and six cameras that have no files."""

    taxonomy = ta.taxonomy("a2d2-38")

    def __init__(self, frames: int) -> None:
        groups = [
            Group(f"201811{day:02}_120000", c) for day in range(1, 24) for c in sorted(CAMERAS)
        ]
        ids = np.array_split(np.arange(frames), len(groups))
        bits = [
            np.full(len(part), modality_bits(["image", "label", "lidar"]), "u1") for part in ids
        ]
        self.catalog, self.roots = Catalog.of(groups, ids, bits), (f"listed-{frames}",)

    def size(self, row):
        return 1920, 1208

    def pixels(self, row, modality, band=None):
        raise ta.MissingError("These frames have no files.")

    def stamp(self, row):
        return ""


def cache_random_table(dataset: ta.Dataset) -> None:
    random, count = np.random.default_rng(0), len(dataset)
    pixels = random.integers(0, 10**5, (38, count)) * (random.random((38, count)) < 0.4)
    for measure, values in {
        measures.LABEL: {f"pixels_{number}": column for number, column in enumerate(pixels)},
        measures.IMAGE: {"brightness": random.random(count)},
        measures.LIDAR: {"points": random.integers(5000, 30_000, count)},
    }.items():
        values |= {"row": dataset.rows, "stamp": measure.stamps(dataset, dataset.rows)}
        for first in range(0, count, 50_000):
            columns = (column[first : first + 50_000].tolist() for column in values.values())
            rows = zip(*columns, strict=True)
            Records.of(dataset, measure).add([dict(zip(values, row, strict=True)) for row in rows])


def filters(frames: int, limit: float) -> Iterator[Row]:
    cache_random_table(dataset := ta.Dataset.of(ListedFrames(frames)))
    with ta.browse(dataset, open=False, wait=False, workers=1) as browser:
        wait_for_table(browser.url)
        times = []
        for step in range(11):  # each condition is new, so no result is reused
            where = f"share_car > 0.01 and brightness < {0.9 - step / 20} and points > 8000"
            query = {"where": where, "camera": "front_center", "sort": "points"}
            times.append(milliseconds(partial(ask, browser.url, "frames", [query])))
        if not json.loads(ask(browser.url, "frames", [query])[0]).get("total"):
            sys.exit("The filter found no frames.")
    yield Row(f"a filter on {frames:,} frames; the limit", statistics.median(times), limit, 1)
    yield Row("the first such filter, which also sorts; the limit", times[0], limit, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="the share of A2D2's frames")
    size = parser.parse_args().size
    rounds = 3 if size >= 1 else 1
    frames = max(round(LABELLED * size), _PAGE * (rounds + 1))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["A2D2_CACHE"] = f"{scratch}/cache"
        folder = compose(real_data(), Path(scratch, "frames"), frames)
        rows = chain(
            first_page(folder, frames, rounds),
            thumbnails(folder, rounds),
            filters(frames, 100),
            filters(round(ALL * size), 500),
        )
        report("The web page", rows)


if __name__ == "__main__":
    main()
