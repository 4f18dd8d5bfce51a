"""Times our code beside its peer, in turns, and prints the ratios with their conditions."""

import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_MEASURED = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    peer: float
    target: float | None = None
    """The least that peer / ours should be."""
    unit: str = "ms"


def real_data() -> Path:
    if "A2D2_TEST_DATA" not in os.environ:
        sys.exit("Set A2D2_TEST_DATA to the folder of real files (see docs/architecture.md).")
    return Path(os.environ["A2D2_TEST_DATA"]).absolute()


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def compare(
    name: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    *,
    target: float | None = None,
    rounds: int = 7,
    items: int = 1,
    warm_up: bool = True,
) -> Row:
    """Median milliseconds an item, after one call to warm up. Taking turns shares any noise."""
    times = [(milliseconds(ours), milliseconds(peer)) for _ in range(rounds + warm_up)][warm_up:]
    our_time, peer_time = (statistics.median(side) / items for side in zip(*times, strict=True))
    return Row(name, our_time, peer_time, target)


def side_by_side(name: str, ours: str, peer: str, rounds: int) -> Row:
    """A line for `a2d2` against a job and source for `scripts`. `{out}` is a new folder."""
    lines = f"tasnir_a2d2 {ours}", f"benchmarks.scripts {peer} {{out}}"
    warm_up = rounds > 1
    runs = [[run_module(line) for line in lines] for _ in range(rounds + warm_up)][warm_up:]
    (our_time, our_peak), (peer_time, peer_peak) = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*runs, strict=True)
    )
    return Row(f"{name} ({our_peak:.0f} and {peer_peak:.0f} MB)", our_time, peer_time)


def run_module(line: str) -> tuple[float, float]:
    """Milliseconds and peak megabytes of `python -m LINE`, where `{out}` is a new path."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _MEASURED, *line.format(out=f"{folder}/out").split()]
        start = time.perf_counter()
        fresh_cache = os.environ | {"A2D2_CACHE": f"{folder}/cache"}
        result = subprocess.run(command, capture_output=True, text=True, env=fresh_cache)
        taken = (time.perf_counter() - start) * 1e3
    if result.returncode:
        sys.exit(f"{line} failed:\n{result.stderr}")
    return taken, int(result.stdout.split()[-1]) / 1024


def in_new_process(work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def peak_megabytes() -> float:
    """This process's peak resident memory. `getrusage` would count its parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def report(conditions: str, rows: Iterable[Row]) -> None:
    """Print a Markdown table, row by row as it is measured."""
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(
        f"{conditions} ({machine})\n\n| case | ours | peer | ratio | target |\n" + "|---" * 5 + "|"
    )
    for row in rows:
        ratio = row.peer / row.ours
        target = f"{row.target:.3g}{' MISSED' * bool(ratio < row.target)}" if row.target else ""
        figures = f"{_figure(row.ours)} {row.unit} | {_figure(row.peer)} {row.unit} | {ratio:.2f}"
        print(f"| {row.name} | {figures} | {target} |", flush=True)


def _figure(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1}f}"
